// Reduces sorted edges. They are cut into chunks by position, so skewed segments cost nothing, and
// the cuts depend on the shapes alone, so the bits do not depend on the number of threads.
#include <atomic>
#include <vector>

#include "cpu/kernels.h"
#include "cpu/memory.h"
#include "cpu/run_totals.h"

namespace jsegment {
namespace {

// The part of one group that has been reduced so far.
template <class Combine, class A>
struct Partial {
  Wide<A>* total;
  int64_t group = -1;
  int32_t count = 0;

  template <class From>
  void add(const From* row, int32_t rows, int width) {
    if (count == 0) std::fill_n(total, width, Combine::template kIdentity<A>);
    Wide<A>* to = total;
#pragma omp simd
    for (int c = 0; c < width; ++c) to[c] = Combine::template apply<Wide<A>>(to[c], row[c]);
    count += rows;
  }

  void write(const Output<A>& output, int width) {
    A row[kPanel];
#pragma omp simd
    for (int c = 0; c < width; ++c) row[c] = total[c];
    output.finish(Index::from(group), 1, row, &count);
  }
};

// Writes the groups strictly between `lower` and `upper`. It may share those two with its
// neighbours, so it only gathers its part of them.
template <class Combine, class A>
struct Chunk {
  Range edges;
  Partial<Combine, A> lower, upper;

  bool reduce(const Job& job, bool prefilled) {
    const int width = job.width;
    const Output<A> output(job);
    EdgeReader reader(job);
    TermReader<A> source(job);
    Runs runs;
    Buffer<A> totals;
    int32_t counts[kBlock];
    Wide<A> open_total[kPanel];
    Partial<Combine, A> open{open_total, lower.group};  // The last group seen.

    // Moves on to a group, and fills the empty ones before it but for the `size` in `between`.
    const auto advance = [&](int64_t group, const int32_t* between, int size) {
      if (open.count && open.group == lower.group) {
        lower.add(open.total, open.count, width);
      } else if (open.count) {
        open.write(output, width);
      }
      if (!prefilled) output.fill_around({open.group + 1, group}, Index::of(between), size);
      open.group = group;
      open.count = 0;
    };

    const auto take = [&](const Terms<A>& terms, const int32_t* group, const int32_t* start,
                          int size) {
#pragma omp simd
      for (int i = 0; i < size; ++i) counts[i] = start[i + 1] - start[i];
      const int first = group[0] == open.group, last = size - 1, whole = last - first;
      const bool dense = whole > 0 && group[last - 1] - group[first] == whole - 1;
      const Index rows = dense ? Index::from(group[first]) : Index::of(group + first);
      // Wide rows go straight to the result, where their stores overlap with the next run's reads.
      A* direct = dense && width >= kLanes<A> ? in_place<A>(job[kOut], rows, width) : nullptr;
      run_totals<Combine>(terms, width, start, direct ? first : size, totals.data);
      if (first) open.add(totals.data, counts[0], width);
      if (first > last) return;
      advance(group[last], group + first, whole);
      if (direct) {
        run_totals<Combine>(terms, width, start + first, whole, direct);
        run_totals<Combine>(terms, width, start + last, 1, totals.data + last * width);
      }
      output.finish(rows, whole, direct ? direct : totals.data + first * width, counts + first);
      open.add(totals.data + last * width, counts[last], width);
    };

    bool sorted = true;
    for (int64_t position = edges.begin; sorted && position < edges.end; position += kBlock) {
      source.for_parts(
          reader.read(position, edges.end), [&](const Terms<A>& terms, const int32_t* groups) {
            sorted = sorted && groups[0] >= open.group && groups[terms.size - 1] <= upper.group &&
                     runs.find(groups, terms.size, terms.consecutive);
            for (int i = 0, step = rows_in_buffer(width); sorted && i < runs.count; i += step) {
              take(terms, runs.group + i, runs.start + i, std::min(step, runs.count - i));
            }
          });
    }
    if (!sorted) return false;
    if (open.group < upper.group) advance(upper.group, nullptr, 0);
    if (open.count) upper.add(open.total, open.count, width);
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
bool reduce_chunks(const Job& job, Pool& pool) {
  const int64_t width = job.width, groups = job.groups();
  const int64_t step = std::max(
      {kFewestChunkEdges, kTaskElements / width * job.edges / (job.edges + groups / kGroupsPerEdge),
       job.edges / kMostChunks / kBlock * kBlock});
  if (!starts_sorted(job)) return false;

  const Output<A> output(job);
  const bool sparse =
      groups > kGroupsPerEdge * job.edges && groups * width > kGroupsPerEdge * kTaskElements;
  const Chunk<Combine, A> everything{{0, job.edges}, {nullptr, -1}, {nullptr, groups}};
  if (job.edges <= step && !sparse) return Chunk<Combine, A>(everything).reduce(job, false);

  // Each chunk's first group bounds the chunk before it, so no two write the same row, whatever
  // the ids hold.
  std::vector<Chunk<Combine, A>> chunks{everything};
  EdgeReader reader(job);
  for (int64_t begin = step; begin < job.edges; begin += step) {
    const int64_t group = first_group(job, reader, {begin, std::min(job.edges, begin + step)});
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
  // A thread takes neighbouring chunks, so that it reads what it has prefetched.
  pool.for_ranges(count, count / (2 * kTasksPerThread * pool.threads()) + 1,
                  [&](int64_t i, int64_t end) {
                    for (; i < end && sorted; ++i) {
                      chunks[i].lower.total = partials.get() + 2 * i * width;
                      chunks[i].upper.total = chunks[i].lower.total + width;
                      if (!chunks[i].reduce(job, prefilled)) sorted = false;
                    }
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
  return with_combine(job.op,
                      [&](auto combine) { return reduce_chunks<decltype(combine), A>(job, pool); });
}

template bool reduce_sorted<float>(const Job&, Pool&);
template bool reduce_sorted<double>(const Job&, Pool&);
template bool reduce_sorted<int32_t>(const Job&, Pool&);

}  // namespace jsegment
