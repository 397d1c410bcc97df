// Damages random tapes, and runs those that pass the check on wild ids, for the sanitizers. Several
// threads must give the bits that one gives.
#include <algorithm>
#include <cstring>
#include <random>

#include "cpu/tapes/opcodes.h"
#include "threads.h"

namespace jsegment {
namespace {

std::mt19937 source(1);

int32_t below(int64_t bound) { return source() % bound; }

int32_t wild() {
  constexpr int32_t kExtremes[] = {INT32_MIN, -1, INT32_MAX, 1 << 24, 1 << 25};
  return below(4) ? below(40) : kExtremes[below(5)];
}

// Writes a valid tape, with every form of instruction.
class Writer {
 public:
  Tape tape{below(2) == 1, 1 + below(200), 32 * (1 + below(3)), kZero + 1, {}, {}, {}, {}};

  Writer() {
    shared_ = add_port(Access::kShared, lanes(), 4, kMostItems);
    ids_ = add_port(Access::kRows, Type::kS32, tape.rows, 1);
    add(Form::kLoad, 1, 0, ids_, 0);
    const auto stored = [&] { return below(2) ? lanes() : kStored[below(std::size(kStored))]; };
    transfer(Form::kLoad, add_port(Access::kRows, stored(), tape.rows, 1 + below(20)), 0);
    transfer(Form::kGather, add_port(Access::kTable, stored(), 7, 1 + below(20)), below(2) * ids_);
    for (const Form form : {Form::kSplat, Form::kProducts, Form::kWeighted, Form::kCombine,
                            Form::kMatmul, Form::kMatmulT, Form::kLanewise, Form::kLanewise}) {
      const int32_t items = 1 + below(form == Form::kMatmul ? kMostItems : 4);
      add(form, items, 1 + below(form == Form::kMatmul ? 4 : kMostTerms), shared_, 0);
    }
    transfer(Form::kStore, add_port(Access::kWritten, stored(), tape.rows, 1 + below(20)), 0);
    const int32_t totals =
        add_port(Access(int(Access::kSum) + below(3)), lanes(), 1 + below(99), 1 + below(20));
    for (int32_t cursor = 0, cursors = 1 + below(2); cursor < cursors; ++cursor) {
      add(Form::kBegin, 1, cursor, totals, 0);
      transfer(Form::kScatter, totals, cursor);
    }
    const int32_t gradient = add_port(Access::kGradient, lanes(), kOuterRows, kOuterColumns);
    add(Form::kOuter, 1 + below(kOuterColumns), kOuterRows, gradient, 0);
  }

 private:
  static constexpr Type kStored[] = {Type::kF32, Type::kBF16, Type::kF16, Type::kS32, Type::kU8};
  static constexpr uint32_t kIds = kZero + 1;  // Their slot.

  Type lanes() const { return tape.wide ? Type::kF64 : Type::kF32; }

  int32_t add_port(Access access, Type type, int64_t rows, int64_t width) {
    tape.ports.push_back({access, int64_t(type), rows, width});
    return tape.ports.size() - 1;
  }

  void transfer(Form form, int32_t port, int32_t terms) {
    for (int32_t width = tape.ports[port].width, column = 0; column < width; column += kMostItems) {
      add(form, std::min(width - column, kMostItems), terms, port, column);
    }
  }

  void read(int count, int64_t bound) {
    while (count--) tape.operands.push_back(below(bound));
  }

  void add(Form form, int32_t items, int32_t terms, int32_t port, int32_t place) {
    const Opcodes& all = opcodes(tape.wide);
    int32_t number = below(all.size());
    while (all[number].form != form) number = below(all.size());
    const int64_t slots = tape.slots, values = 4 * kMostItems;
    tape.headers.push_back({number, items, terms, int32_t(slots), port, place});
    switch (form) {
      case Form::kLanewise: read(items * all[number].arity, slots); break;
      case Form::kSplat: read(items, values); break;
      case Form::kProducts:
      case Form::kWeighted:
      case Form::kCombine:
        tape.factors.insert(tape.factors.end(), 1 + terms * (form == Form::kCombine ? 1 : items),
                            1);
        read(form == Form::kCombine ? terms : 0, slots);
        for (int item = 0; item < items; ++item) {
          read(1 + terms, slots);
          read(form == Form::kCombine ? 0 : terms, form == Form::kWeighted ? values : slots);
        }
        break;
      case Form::kMatmul:
      case Form::kMatmulT: tape.operands.push_back(kZero), read(terms, slots); break;
      case Form::kLoad: break;
      case Form::kGather: tape.operands.push_back(kIds), read(all[number].arity - 1, slots); break;
      case Form::kBegin: return tape.operands.push_back(kIds);
      case Form::kOuter: return read(terms + items, slots);
      case Form::kStore:
      case Form::kScatter: return read(items, slots);
    }
    tape.slots += items;
  }

  int32_t shared_, ids_;
};

void damage(Tape& tape) {
  Port& port = tape.ports[below(tape.ports.size())];
  const auto header = tape.headers.begin() + below(tape.headers.size());
  const auto operand = tape.operands.begin() + below(tape.operands.size());
  int32_t* const fields[] = {&header->opcode, &header->items, &header->terms,
                             &header->result, &header->port,  &header->place};
  switch (below(20)) {
    case 0: tape.headers.erase(header); break;
    case 1: tape.headers.insert(header, Header(tape.headers[below(tape.headers.size())])); break;
    case 2: tape.operands.erase(operand); break;
    case 3: tape.operands.insert(operand, wild()); break;
    case 4: *operand = wild(); break;
    case 5: tape.slots = wild(); break;
    case 6: tape.rows = wild(); break;
    case 7: tape.task_rows = wild(); break;
    case 8: tape.factors.pop_back(); break;
    case 9: port.width = below(70) - 1; break;
    case 10: port.rows = below(70) - 1; break;
    case 11: port.type = below(14) - 1; break;
    case 12: port.access = Access(below(10) - 1); break;
    default: *fields[below(6)] = wild();
  }
}

// Each buffer is an allocation of its exact size.
std::vector<std::vector<char>> buffers_for(const Tape& tape) {
  std::vector<std::vector<char>> buffers;
  for (const Port& port : tape.ports) {
    auto& buffer = buffers.emplace_back(port.rows * port.width * bytes_of(port.stored()), 0x3f);
    std::vector<int32_t> ids(port.stored() == Type::kS32 ? buffer.size() / 4 : 0);
    std::generate(ids.begin(), ids.end(), [] { return below(4) ? below(7) : wild(); });
    if (below(2)) std::sort(ids.begin(), ids.end());
    std::copy_n(reinterpret_cast<char*>(ids.data()), 4 * ids.size(), buffer.begin());
  }
  return buffers;
}

std::vector<std::vector<char>> run(const CheckedTape& tape, std::vector<std::vector<char>> buffers,
                                   Pool&& pool) {
  std::vector<char*> pointers;
  for (auto& buffer : buffers) pointers.push_back(buffer.data());
  run_tape(tape, pointers, pool);
  return buffers;
}

}  // namespace
}  // namespace jsegment

int main() {
  using namespace jsegment;
  int ran = 0, refused = 0;
  for (int trial = 0; trial < 20'000; ++trial) {
    Tape tape = Writer().tape;
    const bool damaged = trial % 100;
    if (damaged) damage(tape);
    try {
      const CheckedTape checked(std::move(tape));
      const auto buffers = buffers_for(checked.tape());
      CHECK(run(checked, buffers, Pool()) == run(checked, buffers, Threads(3 + trial % 2 * 6)));
      ++ran;
    } catch (const std::invalid_argument&) {
      CHECK(damaged);
      ++refused;
    }
  }
  CHECK(ran > 2000 && refused > 2000);
  std::printf("%d tapes ran, and %d were refused.\n", ran, refused);
}
