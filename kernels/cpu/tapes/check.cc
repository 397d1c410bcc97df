// Checks a tape, and decodes it for the interpreter.
#include <algorithm>
#include <map>
#include <set>
#include <stdexcept>

#include "cpu/tapes/frame.h"

namespace jsegment {
namespace {

void require(bool holds, const char* fault) {
  if (!holds) throw std::invalid_argument(std::string("jsegment got a tape with ") + fault);
}

void within(int64_t number, int64_t least, int64_t most) {
  require(number >= least && number <= most, "a number out of range");
}

void check_port(const Port& port, const Tape& tape) {
  within(static_cast<int64_t>(port.access), 0, static_cast<int64_t>(Access::kGradient));
  within(port.type, 0, static_cast<int64_t>(Type::kU8));
  within(port.rows, 1, INT32_MAX);
  const bool by_row = port.access == Access::kRows || port.access == Access::kWritten;
  // Offsets into a table, and within a chunk of rows, have 32 bits.
  within(port.width, 1, INT32_MAX / (by_row ? kChunkRows<float> : port.rows));
  within(port.parts, 1, port.access == Access::kRows ? kMostItems : 1);
  within(port.part, 0, port.parts - 1);
  require(!by_row || port.rows == tape.rows, "a port of the wrong size");
  const Type type = port.stored(), own = tape.wide ? Type::kF64 : Type::kF32;
  const bool converts = by_row || port.access == Access::kTable;
  const bool is_known = (type <= Type::kS32 && type != Type::kF64) || type == Type::kU8;
  require(type == own || (converts && is_known), "a port of the wrong dtype");
  require(port.access != Access::kGradient || port.width % kOuterColumns == 0,
          "a port of the wrong size");
}

}  // namespace

class Checker {
 public:
  explicit Checker(CheckedTape& checked) : checked_(checked), tape_(checked.tape_) {}

  void run() {
    within(tape_.slots, kZero + 1, kMostSlots);
    within(tape_.rows, 1, INT32_MAX - kMostTaskRows);
    within(tape_.task_rows, 1, kMostTaskRows);
    require(tape_.task_rows % kChunkRows<float> == 0, "tasks that are not whole chunks");
    for (const Port& port : tape_.ports) check_port(port, tape_);
    written_.resize(tape_.slots);
    written_[kOne] = written_[kZero] = true;
    for (const Header& header : tape_.headers) decode(header);
    require(operands_ == tape_.operands.size(), "the wrong number of operands");
    require(factors_ == tape_.factors.size(), "the wrong number of factors");
    for (int32_t port = 0; port < int32_t(tape_.ports.size()); ++port) {
      if (tape_.ports[port].access == Access::kWritten) require_stored(port, -1);
    }
    for (size_t i = 0; i < checked_.cursors_.size(); ++i) require_stored(checked_.cursors_[i], i);
  }

 private:
  void require_stored(int32_t port, int32_t cursor) {
    require(stored_[{port, cursor}] == tape_.ports[port].width, "a column that is not stored");
  }

  uint32_t& operand(int64_t bound) {
    require(operands_ < tape_.operands.size(), "the wrong number of operands");
    within(tape_.operands[operands_], 0, bound - 1);
    return tape_.operands[operands_++];
  }

  void read(int64_t count) {
    while (count--) {
      uint32_t& slot = operand(tape_.slots);
      require(written_[slot], "a slot that is read too soon");
      slot *= kSlotBytes;
    }
  }

  const Port& port_of(const Header& header, Access least, Access most) {
    within(header.port, 0, int64_t(tape_.ports.size()) - 1);
    const Port& port = tape_.ports[header.port];
    require(port.access >= least && port.access <= most, "a port that is used the wrong way");
    return port;
  }

  int64_t shared_size(const Header& header) {
    const Port& port = port_of(header, Access::kShared, Access::kShared);
    return port.rows * port.width;
  }

  // A row is moved in whole tiles, so that no two stores meet and none is missed.
  void check_columns(const Header& header, Access least, Access most, int32_t cursor = -1) {
    const Port& port = port_of(header, least, most);
    within(header.place, 0, port.width - header.items);
    if (least < Access::kWritten) return;
    const bool is_tile = header.place % kMostItems == 0 &&
                         header.items == std::min<int64_t>(port.width - header.place, kMostItems);
    require(is_tile && tiles_.insert({header.port, cursor, header.place}).second,
            "a store that is no tile of its own");
    stored_[{header.port, cursor}] += header.items;
    read(header.items);
  }

  void check_sums(const Header& header, Form form) {
    const int64_t terms = header.terms;
    within(terms, 1, kMostTerms);
    is_bare_ = factors_ < tape_.factors.size() && tape_.factors[factors_] == 1;
    factors_ += 1 + terms * (form == Form::kCombine ? 1 : header.items);
    if (form == Form::kCombine) read(terms);
    for (int item = 0; item < header.items; ++item) {
      read(1);
      is_bare_ &= tape_.operands[operands_ - 1] == kZero * kSlotBytes;
      read(form == Form::kProducts ? 2 * terms : terms);
      for (int t = 0; form == Form::kWeighted && t < terms; ++t) operand(shared_size(header));
    }
  }

  // Gives whether it has results.
  bool check_operands(const Header& header, const Opcode& opcode) {
    const int64_t items = header.items, terms = header.terms;
    std::vector<int32_t>& cursors = checked_.cursors_;
    switch (opcode.form) {
      case Form::kLanewise: read(items * opcode.arity); return true;
      case Form::kSplat:
        for (int i = 0; i < items; ++i) operand(shared_size(header));
        return true;
      case Form::kProducts:
      case Form::kWeighted:
      case Form::kCombine: check_sums(header, opcode.form); return true;
      case Form::kMatmul:
      case Form::kMatmulT: {
        const Port& port = port_of(header, Access::kShared, Access::kShared);
        const bool is_transposed = opcode.form == Form::kMatmulT;
        const int64_t rows = is_transposed ? items : terms, columns = is_transposed ? terms : items;
        within(terms, 1, kMostSlots);
        within(header.place, 0, (port.rows - rows + 1) * port.width - columns);
        read(1);
        if (tape_.operands[operands_ - 1] != kZero * kSlotBytes) {
          within(header.result, kZero + 1, tape_.slots - items);
          for (int i = 0; i < items; ++i) {
            require(written_[header.result + i], "a slot that is read too soon");
          }
        }
        read(terms);
        return true;
      }
      case Form::kOuter: {
        const Port& port = port_of(header, Access::kGradient, Access::kGradient);
        within(terms, 1, port.rows);
        within(header.place, 0, (port.rows - terms + 1) * port.width - kOuterColumns);
        require(terms % kOuterRows == 0, "a store that is no tile of its own");
        read(terms + items);
        return false;
      }
      case Form::kLoad: check_columns(header, Access::kRows, Access::kRows); return true;
      case Form::kGather:
        check_columns(header, Access::kTable, Access::kTable);
        within(terms, 0, int64_t(tape_.ports.size()) - 1);
        if (const Port& ids = tape_.ports[terms]; terms) {
          require(ids.access == Access::kRows && ids.stored() == Type::kS32 && ids.width == 1,
                  "a port that is used the wrong way");
        }
        read(opcode.arity);
        return true;
      case Form::kStore: check_columns(header, Access::kWritten, Access::kWritten); return false;
      case Form::kBegin:
        port_of(header, Access::kSum, Access::kMin);
        within(terms, cursors.size(), cursors.size());
        cursors.push_back(header.port);
        read(1);
        return false;
      case Form::kScatter:
        within(terms, 0, int64_t(cursors.size()) - 1);
        require(cursors[terms] == header.port, "a port that is used the wrong way");
        check_columns(header, Access::kSum, Access::kMin, terms);
        return false;
    }
    return false;
  }

  void decode(const Header& header) {
    within(header.opcode, 0, int64_t(opcodes(tape_.wide).size()) - 1);
    const Opcode& opcode = opcodes(tape_.wide)[header.opcode];
    within(header.items, 1, opcode.form == Form::kOuter ? kOuterColumns : kMostItems);
    require(factors_ <= tape_.factors.size(), "the wrong number of factors");
    const void* const wide = tape_.factors.data() + factors_;
    Instruction decoded{header, tape_.operands.data() + operands_,
                        tape_.wide ? wide : checked_.narrow_factors_.data() + factors_, false,
                        opcode.run};
    if (check_operands(header, opcode)) {
      within(header.result, kZero + 1, tape_.slots - header.items);
      std::fill_n(written_.begin() + header.result, header.items, true);
      decoded.result *= kSlotBytes;
    }
    decoded.is_bare = is_bare_;
    checked_.instructions_.push_back(decoded);
  }

  CheckedTape& checked_;
  Tape& tape_;
  size_t operands_ = 0, factors_ = 0;
  bool is_bare_ = false;
  std::vector<uint8_t> written_;
  std::map<std::pair<int32_t, int32_t>, int64_t> stored_;  // Columns, by port and cursor.
  std::set<std::tuple<int32_t, int32_t, int32_t>> tiles_;
};

CheckedTape::CheckedTape(Tape tape)
    : tape_(std::move(tape)), narrow_factors_(tape_.factors.begin(), tape_.factors.end()) {
  Checker(*this).run();
}

const Opcodes& opcodes(bool wide) {
  const auto listed = [](bool wide) {
    Opcodes all;
    for (const auto add : {add_transfers, add_products, add_functions}) add(wide, all);
    return all;
  };
  static const Opcodes kLists[] = {listed(false), listed(true)};
  return kLists[wide];
}

const std::string& opcode_names() {
  static const std::string kNames = [] {
    std::string names;
    for (const Opcode& opcode : opcodes(false)) names += std::string(opcode.name) + " ";
    return names;
  }();
  return kNames;
}

}  // namespace jsegment
