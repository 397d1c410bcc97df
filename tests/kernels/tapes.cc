// Damages random tapes, and runs those that pass the check on wild ids, for the sanitizers. Several
// threads must give the bits that one gives.
#include <algorithm>
#include <random>

#include "cpu/ops/tape.h"
#include "threads.h"

namespace jsegment {
namespace {

std::mt19937 source(1);

int32_t below(int64_t bound) { return source() % bound; }

int32_t wild() {
  constexpr int32_t kExtremes[] = {INT32_MIN, -1, INT32_MAX, 1 << 24, 1 << 25};
  return below(4) ? below(40) : kExtremes[below(5)];
}

// It loads every column, computes a little, and stores every column.
Tape valid_tape() {
  Tape tape{{}, {}, {}, 2};
  auto& words = tape.words;
  const auto transfer = [&](Code code, Access access) {
    const int32_t port = tape.ports.size(), width = 1 + below(20);
    tape.ports.push_back({access, width});
    for (int32_t column = 0, items; column < width; column += items) {
      items = 1 + below(std::min(width - column, kMostItems));
      words.insert(words.end(), {static_cast<int32_t>(code), items, port, column});
      for (int i = 0; i < items; ++i)
        words.push_back(code == Code::kLoad ? tape.slots++ : below(tape.slots));
    }
  };
  for (int i = 0; i < 2; ++i) transfer(Code::kLoad, static_cast<Access>(below(4)));
  for (int i = 0; i < 4; ++i) {
    const auto code = static_cast<Code>(2 + below(i % 2 ? 2 : static_cast<int>(Code::kErf) - 1));
    const int32_t items = 1 + below(3), terms = 1 + below(kMostTerms);
    words.insert(words.end(), {static_cast<int32_t>(code), items});
    int operands = code == Code::kSelect ? 3 : code < Code::kSqrt ? 2 : 1;
    if (code < Code::kSelect) {
      words.push_back(terms);
      tape.factors.insert(tape.factors.end(), terms, 0.5);
      for (int t = 0; code == Code::kCombine && t < terms; ++t) words.push_back(below(tape.slots));
      operands = 1 + terms * (code == Code::kCombine ? 1 : 2);
    }
    for (int item = 0; item < items; ++item, ++tape.slots) {
      words.push_back(tape.slots);
      for (int k = 0; k < operands; ++k) words.push_back(below(tape.slots));
    }
  }
  for (int i = 0; i < 2; ++i) transfer(Code::kStore, static_cast<Access>(4 + below(2)));
  return tape;
}

void damage(Tape& tape) {
  Port& port = tape.ports[below(tape.ports.size())];
  const auto word = tape.words.begin() + below(tape.words.size());
  switch (below(12)) {
    case 0: tape.words.erase(word, tape.words.end()); break;
    case 1: tape.words.erase(word); break;
    case 2: tape.words.insert(word, wild()); break;
    case 3: tape.slots = wild(); break;
    case 4: tape.factors.pop_back(); break;
    case 5: port.width = below(24) - 1; break;
    case 6: port.access = static_cast<Access>(below(8) - 1); break;
    default: *word = wild();
  }
}

// Each buffer is an allocation of its exact size.
template <class A>
std::vector<std::vector<char>> run(const Tape& tape, const std::vector<int32_t>& ids, Pool&& pool) {
  std::vector<std::vector<char>> buffers, runs;
  std::vector<Matrix> matrices;
  const int64_t edges = ids.size();
  for (const auto [access, width] : tape.ports) {
    const bool sums = access == Access::kSummed;
    const bool has_ids = sums || access == Access::kClamped || access == Access::kOrZero;
    const int64_t rows = has_ids ? 7 : access == Access::kShared ? 1 : edges;
    buffers.emplace_back(rows * width * (sums ? sizeof(double) : sizeof(A)), 0x3f);
    runs.emplace_back(sums ? edges * width * sizeof(A) : 0);
    matrices.push_back(
        {rows, buffers.back().data(), has_ids ? ids.data() : nullptr, runs.back().data()});
  }
  run_tape(tape, sizeof(A) == 4 ? Type::kF32 : Type::kF64, edges, matrices, pool);
  return buffers;
}

}  // namespace
}  // namespace jsegment

int main() {
  using namespace jsegment;
  int ran = 0, refused = 0;
  for (int trial = 0; trial < 20'000; ++trial) {
    Tape tape = valid_tape();
    const bool damaged = trial % 100;
    if (damaged) damage(tape);
    try {
      tape = checked(std::move(tape));
    } catch (const std::invalid_argument&) {
      CHECK(damaged);
      ++refused;
      continue;
    }
    std::vector<int32_t> ids(1 + below(100));
    std::generate(ids.begin(), ids.end(), [] { return below(4) ? below(7) : wild(); });
    if (below(2)) std::sort(ids.begin(), ids.end());
    const auto each = ++ran % 2 ? run<float> : run<double>;
    CHECK(each(tape, ids, Pool()) == each(tape, ids, Threads(3)));
  }
  CHECK(ran > 2000 && refused > 2000);
}
