// Reduces sorted edges. They are cut into chunks by position, so skewed segments cost nothing, and
// the cuts depend on the shapes alone, so the bits do not depend on the number of threads.
#include <atomic>
#include <vector>

#include "cpu/reductions/cursor.h"
#include "cpu/reductions/reductions.h"
#include "cpu/vectors/memory.h"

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
  bool reduce(const Job& job, const Feed<Combine, A>& feed) {
    Cursor<Combine, A> cursor(job, lower, upper);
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
  const int64_t cost = width + (job[kIndices] ? kEdgeCost : 0);
  const int64_t task_edges = kTaskElements / cost * job.edges / (job.edges + groups / kFewEdges);
  const int64_t usual = std::max({kFewestChunkEdges, task_edges, job.edges / kMostChunks});
  // Under a quarter of that is not worth another chunk, for which a thread might have to wake.
  const int64_t wanted = std::max<int64_t>(1, (job.edges + usual * 3 / 4) / usual);
  const int64_t step = parts_of(job.edges, wanted * kPiece) * kPiece;

  const Output<A> output(job);
  const Chunk<Combine, A> everything{{0, job.edges}, {nullptr, -1}, {nullptr, groups}};
  if (job.edges <= step) return Chunk<Combine, A>(everything).reduce(job, feed);

  // Each chunk's first group bounds the chunk before it, so no two write the same row, whatever
  // the ids hold.
  std::vector<Chunk<Combine, A>> chunks{everything};
  EdgeReader reader(job);
  for (int64_t begin = step; begin < job.edges; begin += step) {
    reader.expect(begin + kRowsAhead / 2 * step);
    const int64_t group = first_group(job, reader, {begin, std::min(job.edges, begin + step)});
    if (group < 0 && feed) continue;  // Its padding stays in the chunk before it.
    Chunk<Combine, A>& previous = chunks.back();
    previous.edges.end = std::min(previous.edges.end, begin);
    if (group < 0) continue;
    if (group < previous.lower.group) return false;
    previous.upper.group = group;
    chunks.push_back({{begin, job.edges}, {nullptr, group}, {nullptr, groups}});
  }

  const int64_t count = chunks.size();
  const Scratch<Wide<A>> partials((2 * count + 1) * width);
  std::atomic<bool> sorted{true};
  pool.for_each(count, [&](int64_t i) {
    chunks[i].lower.total = partials.get() + 2 * i * width;
    chunks[i].upper.total = chunks[i].lower.total + width;
    if (sorted && !chunks[i].reduce(job, feed)) sorted = false;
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

}  // namespace

template <class A>
bool reduce_sorted(const Job& job, Pool& pool) {
  return with_combine(job.op, [&](auto combine) {
    return reduce_chunks<decltype(combine), A>(job, pool, nullptr);
  });
}

bool sum_sorted(const Job& job, Pool& pool, const Feed<Sum, float>& feed) {
  return reduce_chunks(job, pool, feed);
}

template bool reduce_sorted<float>(const Job&, Pool&);
template bool reduce_sorted<double>(const Job&, Pool&);
template bool reduce_sorted<int32_t>(const Job&, Pool&);

}  // namespace jsegment
