// The kernels that sweep the rows in order, with a state for each segment and column.
#include <cmath>

#include "cpu/edges/rows.h"
#include "cpu/ops/ops.h"
#include "cpu/vectors/combine.h"
#include "cpu/vectors/memory.h"

namespace jsegment {
namespace {

// A product that neither overflows nor underflows, and from which a factor can be taken out.
class Product {
 public:
  void multiply(double x) {
    if (std::isnormal(x)) {
      const double product = mantissa_ * mantissa(x);
      exponent_ = std::clamp(exponent_ + exponent(x) + exponent(product), -kFar, kFar);
      mantissa_ = mantissa(product);
    } else {
      uint8_t& count = specials_[kind(x)];
      count += count < 2;
      mantissa_ *= std::copysign(1.0, x);
    }
  }

  double without(double x) const {
    const bool normal = std::isnormal(x);
    const double rest = mantissa_ / (normal ? mantissa(x) : std::copysign(1.0, x));
    if (specials_[kZero] | specials_[kInfinite] | specials_[kNan]) {
      const auto others = [&](Kind special) {
        return specials_[special] > (!normal && kind(x) == special);
      };
      if (others(kNan) || (others(kZero) && others(kInfinite))) return NAN;
      if (others(kZero) || others(kInfinite))
        return std::copysign(others(kZero) ? 0 : INFINITY, rest);
    }
    const int power = std::clamp(exponent_ - (normal ? exponent(x) : 0), -2000, 2000);
    return rest * two_to(power / 2) * two_to(power - power / 2);
  }

 private:
  // Subnormals count as zero, as they do everywhere on XLA's threads.
  enum Kind { kZero, kInfinite, kNan };
  static constexpr int kFar = 1 << 30;
  static constexpr uint64_t kExponentBits = uint64_t{0x7ff} << 52;

  static Kind kind(double x) { return std::isnan(x) ? kNan : std::isinf(x) ? kInfinite : kZero; }
  static int exponent(double x) {
    return static_cast<int>(bit_cast<uint64_t>(x) >> 52 & 0x7ff) - 1023;
  }
  static double two_to(int power) { return bit_cast<double>(uint64_t(power + 1023) << 52); }
  static double mantissa(double x) {
    return bit_cast<double>((bit_cast<uint64_t>(x) & ~kExponentBits) | bit_cast<uint64_t>(1.0));
  }

  double mantissa_ = 1;
  int32_t exponent_ = 0;
  uint8_t specials_[3] = {};  // Factors of each Kind, counted up to two.
};

// Calls step(state, x) on each element of the owned segments, from the first row or from the last.
// What it returns, if anything, is that element's result.
template <class A, class State, class Step>
void sweep(const Job& job, Range owned, State* states, const Step step) {
  constexpr bool kWrites = !std::is_void_v<decltype(step(*states, A{}))>;
  EdgeReader reader(job, owned);
  Buffer<A> inputs, results;
  const int64_t size = rows_in_buffer(job.width), blocks = (job.edges + size - 1) / size;
  for (int64_t number = 0; number < blocks; ++number) {
    const int64_t begin = (job.reverse ? blocks - 1 - number : number) * size;
    const Block block = reader.read(begin, std::min(job.edges, begin + size));
    const A* x = fetch(job[kTable], block.edge, block.size, job.width, inputs.data);
    with_width(job.width, [&](auto width) {
      const int direction = job.reverse ? -1 : 1;
      for (int left = block.size, i = job.reverse ? left - 1 : 0; left--; i += direction) {
        State* state = states + block.segment[i] * width;
#pragma omp simd
        for (int64_t c = 0; c < width; ++c) {
          if constexpr (kWrites) {
            results.data[i * width + c] = step(state[c], x[i * width + c]);
          } else {
            step(state[c], x[i * width + c]);
          }
        }
      }
    });
    if constexpr (kWrites) deposit(job[kOut], block.edge, block.size, job.width, results.data);
  }
}

// Calls body(owned segments, states) with fresh states, for each owner.
template <class State, class Body>
void with_states(const Job& job, Pool& pool, int64_t lone_bytes, const Body& body) {
  const int64_t bytes = job.num_segments * job.width * sizeof(State);
  const Scratch<State> states(job.num_segments * job.width);
  prefer_huge_pages(states.get(), bytes);
  // The owners of narrow shuffled rows would write to the same cache lines.
  const bool alone =
      job[kOut].row_bytes() < kCacheLine && bytes <= lone_bytes && !starts_sorted(job);
  const int64_t count =
      std::clamp<int64_t>(job.edges * job.width / kTaskElements, 1, alone ? 1 : pool.threads());
  const std::vector<Range> owners = share_groups(job, count);
  pool.for_each(owners.size(), [&](int64_t i) {
    std::uninitialized_fill_n(states.get() + owners[i].begin * job.width,
                              owners[i].size() * job.width, State{});
    body(owners[i], states.get());
  });
}

}  // namespace

template <class A>
void scan_rows(const Job& job, Pool& pool) {
  const Output<A> output(job);
  pool.for_ranges(job.edges, kLargeJob, [&](int64_t begin, int64_t end) {
    EdgeReader reader(job);
    for (int64_t at = begin; at < end; at += kBlock) {
      const Block block = reader.read(at, end);
      output.fill_around({at, std::min(end, at + kBlock)}, block.edge, block.size);
    }
  });
  if (job.op == Op::kCumsum) {
    with_states<Wide<A>>(job, pool, kL3Bytes, [&](Range owned, Wide<A>* sums) {
      sweep<A>(job, owned, sums, [exclusive = job.exclusive](Wide<A>& sum, A x) {
        const Wide<A> before = sum;
        sum += x;
        return exclusive ? before : sum;
      });
    });
  } else if constexpr (std::is_floating_point_v<A>) {
    with_states<Product>(job, pool, kL2Bytes / 64, [&](Range owned, Product* products) {
      sweep<A>(job, owned, products, [](Product& product, A x) { product.multiply(x); });
      sweep<A>(job, owned, products, [](Product& product, A x) { return product.without(x); });
    });
  }
}

template void scan_rows<float>(const Job&, Pool&);
template void scan_rows<double>(const Job&, Pool&);
template void scan_rows<int32_t>(const Job&, Pool&);

}  // namespace jsegment
