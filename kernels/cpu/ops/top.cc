// The first few edges of each segment, in one pass and with no sort.
#include "cpu/edges/rows.h"
#include "cpu/ops/ops.h"
#include "cpu/vectors/memory.h"

namespace jsegment {
namespace {

// The edge's value and its number, in one integer that is larger for the edge that comes first.
template <class A>
JSEGMENT_INLINE int64_t key_of(A value, int32_t edge, int32_t flip) {
  int32_t bits = bit_cast<int32_t>(value);
  if constexpr (std::is_floating_point_v<A>) {
    bits ^= bits >> 31 & INT32_MAX;
    bits = value == 0 ? 0 : bits;
    bits = value != value ? INT32_MAX : bits;
  }
  return int64_t{bits ^ flip} * (int64_t{1} << 32) + (INT32_MAX - edge);
}

// Each key sinks through its segment's list, with no branch on the data.
template <class A, class Width>
void keep_best(const Job& job, Range owned, Width width, int64_t* lists) {
  const int64_t depth = job.depth, size = depth * width;
  const int32_t flip = job.reverse ? 0 : -1;
  std::fill_n(lists + owned.begin * size, owned.size() * size, INT64_MIN);
  EdgeReader reader(job, owned);
  for (int64_t position = 0; position < job.edges; position += kBlock) {
    reader.read(position, job.edges).split(rows_in_buffer(width), [&](const Block& part) {
      Buffer<A> buffer;
      Buffer<int64_t> keys;
      const A* rows = fetch(job[kProbe], part.edge, part.size, width, buffer.data);
      const Index edges = part.edge;
      if constexpr (std::is_same_v<Width, Int<1>>) {
#pragma omp simd
        for (int i = 0; i < part.size; ++i) keys.data[i] = key_of(rows[i], edges[i], flip);
      } else {
        for (int i = 0; i < part.size; ++i) {
          const int32_t edge = edges[i];
#pragma omp simd
          for (int c = i * width; c < (i + 1) * width; ++c)
            keys.data[c] = key_of(rows[c], edge, flip);
        }
      }
      for (int i = 0; i < part.size; ++i) {
        int64_t* list = lists + part.segment.list[i] * size;
        prefetch(lists, part.segment.list[i + kRowsAhead] * size * sizeof *list, 1);
        if constexpr (std::is_same_v<Width, Int<1>>) {
          int64_t key = keys.data[i];
          for (int64_t j = 0; j < depth; ++j) {
            const int64_t swap = (key ^ list[j]) & -int64_t{key > list[j]};
            list[j] ^= swap;
            key ^= swap;
          }
        } else {
          for_columns<int64_t>(width, [&](auto lanes, int64_t c) JSEGMENT_LAMBDA {
            auto key = load<int64_t, lanes>(keys.data + i * width + c);
            for (int64_t at = c; at < size; at += width) {
              const auto held = load<int64_t, lanes>(list + at);
              store<int64_t, lanes>(list + at, key > held ? key : held);
              key = key > held ? held : key;
            }
          });
        }
      }
    });
  }
  for (int64_t row = owned.begin * depth; row < owned.end * depth; ++row) {
    int32_t* out = job[kOut].as<int32_t>() + row * job[kOut].stride;
    for (int64_t c = 0; c < width; ++c) {
      const int64_t key = lists[row * width + c];
      out[c] = key == INT64_MIN ? -1 : INT32_MAX - (key & INT32_MAX);
    }
  }
}

void keep_first(const Job& job, Range owned, int32_t* counts) {
  const int64_t depth = job.depth;
  int32_t* const out = job[kOut].as<int32_t>();
  std::fill_n(counts + owned.begin, owned.size(), 0);
  set<int32_t>(out + owned.begin * depth, -1, owned.size() * depth);
  EdgeReader reader(job, owned);
  for (int64_t position = 0; position < job.edges; position += kBlock) {
    const Block block = reader.read(position, job.edges);
    // A run's count stays in a register.
    for (int i = 0; i < block.size;) {
      const int64_t segment = block.segment.list[i];
      int32_t count = counts[segment];
      do {
        if (count < depth) out[segment * depth + count++] = block.edge[i];
      } while (++i < block.size && block.segment.list[i] == segment);
      counts[segment] = count;
    }
  }
}

}  // namespace

template <class A>
void stream_top(const Job& job, Pool& pool) {
  const int64_t work = job.edges * job.width / kTaskElements;
  const auto owners = share_groups(job, std::clamp<int64_t>(work, 1, pool.threads()));
  const Scratch<int32_t> counts(job[kProbe] ? 0 : job.num_segments);
  const Scratch<int64_t> lists(job[kProbe] ? job.num_segments * job.depth * job.width : 0);
  pool.for_each(owners.size(), [&](int64_t i) {
    if (!job[kProbe]) return keep_first(job, owners[i], counts.get());
    if (job.width == 1) return keep_best<A>(job, owners[i], Int<1>{}, lists.get());
    keep_best<A>(job, owners[i], job.width, lists.get());
  });
}

template void stream_top<float>(const Job&, Pool&);
template void stream_top<int32_t>(const Job&, Pool&);

}  // namespace jsegment
