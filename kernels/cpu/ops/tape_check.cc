// The interpreter trusts a tape that has passed this.
#include <set>
#include <stdexcept>
#include <string>

#include "cpu/ops/tape.h"
#include "cpu/ops/tape_slots.h"

namespace jsegment {
namespace {

void require(bool holds, const char* fault) {
  if (!holds) throw std::invalid_argument(std::string("jsegment got a tape with ") + fault);
}

class Checker {
 public:
  explicit Checker(Tape& tape) : tape_(tape), written_(tape.slots), stored_(tape.ports.size()) {
    written_[0] = written_[1] = true;
  }

  void run() {
    while (at_ < tape_.words.size()) instruction();
    require(factors_ == tape_.factors.size(), "the wrong number of factors");
    for (size_t i = 0; i < stored_.size(); ++i) {
      const Port& port = tape_.ports[i];
      require(port.access < Access::kWritten || stored_[i].size() == size_t(port.width),
              "a column that is not stored");
    }
  }

 private:
  int64_t between(int64_t least, int64_t most) {
    require(at_ < tape_.words.size(), "an instruction that is cut short");
    const int64_t word = tape_.words[at_++];
    require(word >= least && word <= most, "a number out of range");
    return word;
  }
  int64_t slot(int64_t least) {
    const int64_t number = between(least, tape_.slots - 1);
    tape_.words[at_ - 1] *= kSlotBytes;
    return number;
  }
  void read(int64_t count) {
    while (count--) require(written_[slot(0)], "a slot that is read too soon");
  }
  void compute(int64_t items, int64_t operands) {
    while (items--) {
      const int64_t result = slot(2);
      read(operands);
      written_[result] = true;
    }
  }

  void transfer(bool stores, int64_t items) {
    const int64_t number = between(0, int64_t(tape_.ports.size()) - 1);
    const Port& port = tape_.ports[number];
    const int64_t column = between(0, port.width - items);
    require(stores == (port.access >= Access::kWritten), "a port that is used the wrong way");
    if (!stores) return compute(items, 0);
    read(items);
    for (int64_t i = 0; i < items; ++i) stored_[number].insert(column + i);
  }

  void instruction() {
    const auto code = static_cast<Code>(between(0, static_cast<int>(Code::kErf)));
    const int64_t items = between(1, kMostItems);
    if (code <= Code::kStore) return transfer(code == Code::kStore, items);
    if (code >= Code::kSelect) {
      return compute(items, code == Code::kSelect ? 3 : code < Code::kSqrt ? 2 : 1);
    }
    const int64_t terms = between(1, kMostTerms);
    factors_ += terms;
    if (code == Code::kCombine) read(terms);
    compute(items, 1 + (code == Code::kCombine ? terms : 2 * terms));
  }

  Tape& tape_;
  size_t at_ = 0, factors_ = 0;
  std::vector<uint8_t> written_;
  std::vector<std::set<int64_t>> stored_;
};

}  // namespace

Tape checked(Tape tape) {
  require(tape.slots > 1 && tape.slots <= kMostSlots, "too few or too many slots");
  for (const Port& port : tape.ports) {
    require(port.width > 0 && port.access >= Access::kRows && port.access <= Access::kSummed,
            "a port out of range");
  }
  Checker(tape).run();
  return tape;
}

}  // namespace jsegment
