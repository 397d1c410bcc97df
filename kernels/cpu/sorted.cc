// Reduces sorted edges. They are cut into chunks by position, so skewed segments cost nothing, and
// the cuts depend on the shapes alone, so the bits do not depend on the number of threads.
#include <atomic>
#include <vector>

#include "cpu/aligned_rows.h"
#include "cpu/cursor.h"
#include "cpu/kernels.h"
#include "cpu/memory.h"
#include "cpu/packed_panels.h"

namespace jsegment {
namespace {

// The usual Feed.
template <class Combine, class A>
bool feed_terms(const Job& job, Range edges, Cursor<Combine, A>& cursor) {
  EdgeReader reader(job);
  TermReader<A> source(job, true);
  const auto take = [&](const Block& block) {
    int taken = 0, offered = 0;
    source.for_parts(block, [&](const Terms<A>& terms) {
      if (taken == offered) taken += cursor.take(terms);
      offered += terms.size;
    });
    return taken;
  };
  // A sweep checks its own edges. So the reader does only from some padding on, while there is
  // more.
  bool padded = false;
  for (int64_t position = edges.begin; position < edges.end;) {
    if (!padded && source.only_points()) {
      const int64_t end = std::min(edges.end, position + source.longest_block());
      const int taken = take(reader.read_unchecked(position, end));
      position += taken;
      if (taken) continue;
    }
    const Block block = reader.read(position, edges.end);
    if (take(block) < block.size) return false;
    padded = block.size < kBlock;
    position += kBlock;
  }
  return true;
}

// Some edges, and their parts of the groups that they may share with their neighbours.
template <class Combine, class A>
struct Chunk {
  Range edges;
  Partial<Combine, A> lower, upper;

  // Returns false if the edges are not sorted.
  bool reduce(const Job& job, bool prefilled, const Feed<Combine, A>& feed) {
    Cursor<Combine, A> cursor(job, lower, upper, prefilled);
    if (!(feed ? feed(job, edges, cursor) : feed_terms(job, edges, cursor))) return false;
    cursor.close();
    return true;
  }
};

// The group of the first edge that counts, or -1.
int64_t first_group(const Job& job, EdgeReader& reader, Range edges) {
  for (int64_t at = edges.begin, size = 1; at < edges.end; at += size, size = kBlock) {
    const Block block = reader.read(at, std::min(edges.end, at + size));
    if (block.size) return block.groups(job)[0];
  }
  return -1;
}

template <class Combine, class A>
bool reduce_chunks(const Job& job, Pool& pool, const Feed<Combine, A>& feed) {
  const int64_t width = job.width, groups = job.groups();
  const int64_t cost = width + (job[kIndices] ? kGatherCost : 0);
  const int64_t task_edges =
      kTaskElements / cost * job.edges / (job.edges + groups / kGroupsPerEdge);
  const int64_t usual = std::max({kFewestChunkEdges, task_edges, job.edges / kMostChunks});
  const int64_t step = parts_of(job.edges, count_chunks(job.edges, usual) * kPiece) * kPiece;

  const Output<A> output(job);
  const bool sparse =
      groups > kGroupsPerEdge * job.edges && groups * width > kGroupsPerEdge * kTaskElements;
  const Chunk<Combine, A> everything{{0, job.edges}, {nullptr, -1}, {nullptr, groups}};
  if (job.edges <= step && !sparse) return Chunk<Combine, A>(everything).reduce(job, false, feed);

  // Each chunk's first group bounds the chunk before it, so no two write the same row, whatever
  // the ids hold.
  std::vector<Chunk<Combine, A>> chunks{everything};
  EdgeReader reader(job);
  for (int64_t begin = step; begin < job.edges; begin += step) {
    reader.expect(begin + kChunksAhead * step);
    const int64_t group = first_group(job, reader, {begin, std::min(job.edges, begin + step)});
    if (group < 0 && feed) continue;  // Its padding stays in the chunk before it.
    Chunk<Combine, A>& previous = chunks.back();
    previous.edges.end = std::min(previous.edges.end, begin);
    if (group < 0) continue;
    if (group < previous.lower.group) return false;
    previous.upper.group = group;
    chunks.push_back({{begin, job.edges}, {nullptr, group}, {nullptr, groups}});
  }

  // With mostly empty groups the fill is the work, and most of it may fall to one chunk.
  const bool prefilled =
      sparse && std::any_of(chunks.begin(), chunks.end(), [&](const auto& chunk) {
        return chunk.upper.group - chunk.lower.group > groups / kGroupsPerEdge;
      });
  if (prefilled) {
    pool.for_ranges(groups, kTaskElements / width,
                    [&](int64_t begin, int64_t end) { output.fill({begin, end}); });
  }
  const int64_t count = chunks.size();
  const Scratch<Wide<A>> partials((2 * count + 1) * width);
  std::atomic<bool> sorted{true};
  AlignedRows aligned(job, pool.threads());
  pool.for_each(count, [&](int64_t i) {
    chunks[i].lower.total = partials.get() + 2 * i * width;
    chunks[i].upper.total = chunks[i].lower.total + width;
    if (sorted && !chunks[i].reduce(aligned.own_job(), prefilled, feed)) sorted = false;
  });
  if (!sorted) return false;

  Partial<Combine, A> shared{partials.get() + 2 * count * width};
  for (const auto& chunk : chunks) {
    for (const auto& part : {chunk.lower, chunk.upper}) {
      if (!part.count) continue;
      if (part.group != shared.group) {
        if (shared.count) shared.write(output, width);
        shared = {shared.total, part.group};
      }
      shared.add(part.total, part.count, width);
    }
  }
  if (shared.count) shared.write(output, width);
  return true;
}

template <class Combine, class A>
bool reduce_panels(const Job& job, Pool& pool, const Feed<Combine, A>& feed) {
  const auto reduce = [&](const Job& columns) { return reduce_chunks(columns, pool, feed); };
  const PackedPanels panels(job);
  return panels.pays() ? panels.for_each(pool, reduce) : reduce(job);
}

}  // namespace

template <class A>
bool reduce_sorted(const Job& job, Pool& pool) {
  return starts_sorted(job) && with_combine(job.op, [&](auto combine) {
           return reduce_panels<decltype(combine), A>(job, pool, nullptr);
         });
}

bool sum_sorted(const Job& job, Pool& pool, const Feed<Sum, float>& feed) {
  return starts_sorted(job) && reduce_panels(job, pool, feed);
}

template bool reduce_sorted<float>(const Job&, Pool&);
template bool reduce_sorted<double>(const Job&, Pool&);
template bool reduce_sorted<int32_t>(const Job&, Pool&);

}  // namespace jsegment
