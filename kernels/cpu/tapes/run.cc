// Shares the rows among threads in tasks of a fixed size. A thread takes its own through the tape.
#include <deque>

#include "cpu/tapes/totals.h"

namespace jsegment {
namespace {

bool has_totals(const Port& port) { return port.access > Access::kWritten; }

// A thread's memory, which it keeps from task to task.
template <class A>
class Worker {
 public:
  Worker(const CheckedTape& checked, char* const* buffers, std::deque<SharedTotals<A>>& totals)
      : checked_(checked),
        tape_(checked.tape()),
        chunks_(
            std::clamp<int64_t>(kTapeSlotsBytes / (tape_.slots * kSlotBytes), 1, kMostTapeChunks)),
        slots_(chunks_ * tape_.slots),
        runs_(chunks_ * checked.cursors().size()),
        partials_(tape_.ports.size()) {
    for (int64_t chunk = 0; chunk < chunks_; ++chunk) {
      SlotOf<A>* const own = slots_.get() + chunk * tape_.slots;
      for (Lanes<A>& one : own[kOne].vectors) one = splat<Lanes<A>>(A{1});
      for (Lanes<A>& zero : own[kZero].vectors) zero = -Lanes<A>{};
    }
    int64_t most = 0;
    for (size_t i = 0; i < partials_.size(); ++i) {
      if (has_totals(tape_.ports[i])) most = std::max(most, add_sink(i, totals[sinks_.size()]));
    }
    order_ = lists_.emplace_back(most).get();
    frame_ = {tape_.ports.data(),
              buffers,
              partials_.data(),
              runs_.data(),
              reinterpret_cast<char*>(slots_.get()),
              int64_t(checked.cursors().size()),
              tape_.slots * kSlotBytes,
              0,
              0};
  }

  void run(int64_t task) {
    for (const Sink& sink : sinks_) {
      Partial& partial = *sink.partial;
      if (partial.is_dense)
        std::memset(partial.rows, 0, partial.count * partial.stride * sizeof(A));
    }
    const int64_t end = std::min((task + 1) * tape_.task_rows, tape_.rows);
    for (frame_.first = task * tape_.task_rows; frame_.first < end; frame_.first = frame_.end) {
      frame_.end = std::min(frame_.first + chunks_ * kChunkRows<A>, end);
      for (const Instruction& each : checked_.instructions()) each.run(each, frame_);
      for (const Sink& sink : sinks_) {
        if (!sink.own) continue;
        sink.own->add(*sink.partial, sink.partial->count, [](int64_t i) { return i; });
        sink.partial->count = 0;
      }
    }
    for (const Sink& sink : sinks_) {
      const Partial made = sink.own ? sink.own->listed(sink.listed_ids) : *sink.partial;
      sink.shared->add_in_turn(made, task, order_);
      if (sink.own) sink.own->clear(made);
      if (!sink.partial->is_dense) sink.partial->count = 0;
    }
  }

 private:
  // Where a task has more rows than there are totals, it keeps totals of its own. Fewer lines then
  // pass from core to core.
  struct Sink {
    Partial* partial;
    SharedTotals<A>* shared;
    Totals<A>* own;
    int32_t* listed_ids;
  };

  // Gives the most rows that a task can have for it.
  int64_t add_sink(int32_t number, SharedTotals<A>& shared) {
    const Port& port = tape_.ports[number];
    const bool is_dense = port.access == Access::kGradient;
    const int64_t cursors =
        std::count(checked_.cursors().begin(), checked_.cursors().end(), number);
    const bool has_own = !is_dense && port.rows < cursors * tape_.task_rows;
    const int64_t rows =
        is_dense ? port.rows : cursors * (has_own ? chunks_ * kChunkRows<A> : tape_.task_rows);
    const int64_t unit = port.width * sizeof(A) <= 16 ? 16 / sizeof(A) : kLanes<A>;
    const int64_t stride = (port.width + unit - 1) / unit * unit;
    Partial& partial = partials_[number];
    partial = {reinterpret_cast<char*>(rows_.emplace_back(rows * stride).get()),
               lists_.emplace_back(rows + kSlack).get(), is_dense ? rows : 0, stride, is_dense};
    std::iota(partial.ids, partial.ids + partial.count, 0);
    Sink& sink = sinks_.emplace_back(Sink{&partial, &shared, nullptr, nullptr});
    if (!has_own) return rows;
    sink.own = &own_.emplace_back(port, rows_.emplace_back(port.rows * port.width).get());
    sink.own->clear(0, port.rows);
    sink.listed_ids = lists_.emplace_back(port.rows).get();
    return port.rows;
  }

  const CheckedTape& checked_;
  const Tape& tape_;
  const int64_t chunks_;
  const Scratch<SlotOf<A>> slots_;
  std::vector<Runs> runs_;
  std::vector<Partial> partials_;
  std::vector<Sink> sinks_;
  std::deque<Totals<A>> own_;
  std::deque<Scratch<A>> rows_;
  std::deque<Scratch<int32_t>> lists_;
  int32_t* order_;
  Frame frame_;
};

template <class A>
void run_as(const CheckedTape& checked, const std::vector<char*>& buffers, Pool& pool) {
  struct Piece {
    Totals<A>* totals;
    int64_t begin, end;
  };
  const Tape& tape = checked.tape();
  std::deque<SharedTotals<A>> totals;
  std::vector<Piece> pieces;
  int64_t bytes = 0;
  for (size_t i = 0; i < buffers.size(); ++i) {
    const Port& port = tape.ports[i];
    if (port.access >= Access::kWritten) {
      prefer_huge_pages(buffers[i], port.rows * port.width * bytes_of(port.stored()));
    }
    if (!has_totals(port)) continue;
    totals.emplace_back(port, buffers[i], pool.threads());
    bytes += port.rows * port.width * sizeof(A);
    const int64_t step = std::max<int64_t>(kClearedBytes / (port.width * sizeof(A)), 1);
    for (int64_t row = 0; row < port.rows; row += step) {
      pieces.push_back({&totals.back(), row, std::min(row + step, port.rows)});
    }
  }
  Pool alone;
  Pool& for_pieces = bytes > kClearedBytes ? pool : alone;
  const auto each_piece = [&](void (Totals<A>::*method)(int64_t, int64_t)) {
    for_pieces.for_each(pieces.size(), [&](int64_t i) {
      (pieces[i].totals->*method)(pieces[i].begin, pieces[i].end);
    });
  };

  each_piece(&Totals<A>::clear);
  const int64_t tasks = (tape.rows + tape.task_rows - 1) / tape.task_rows;
  std::atomic<int64_t> next{0};
  pool.for_each(std::min(tasks, pool.threads()), [&](int64_t) {
    if (next >= tasks) return;
    Worker<A> worker(checked, buffers.data(), totals);  // Nothing throws once a task is taken.
    for (int64_t task; (task = next++) < tasks;) worker.run(task);
  });
  each_piece(&Totals<A>::finish);
}

}  // namespace

void run_tape(const CheckedTape& tape, const std::vector<char*>& buffers, Pool& pool) {
  (tape.tape().wide ? run_as<double> : run_as<float>)(tape, buffers, pool);
}

}  // namespace jsegment
