// Every threshold of the CPU kernels, with its reason. Those that order additions depend on shapes
// alone, so that the bits do not depend on the threads.
#pragma once

#include <algorithm>
#include <cstdint>

namespace jsegment {

// ---- Buffers. A task's few lists and buffers stay in the first cache together.

constexpr int kBlock = 1024;     // Edges in a block.
constexpr int kPanel = 512;      // Columns in a job.
constexpr int kElements = 2048;  // Elements in a buffer.
// Edges that are swept where they lie. To start a block costs as much as a hundred narrow rows.
constexpr int kLongBlock = 8 * kBlock;

// ---- Accuracy

// No sum of float32 is a longer chain of roundings than this and a few more, which keeps it within
// 1e-5 of the sum of its terms' magnitudes.
constexpr int kLap = 128;
// Sorted rows are summed in pieces of this many, and those of a block are then added.
constexpr int kPiece = 16;
static_assert(kPiece + kBlock / kPiece <= kLap);

// ---- Prefetching

// Bytes ahead of a sequential read. The kernels take turns on several streams, a block at a time,
// and the processor's own prefetcher does not keep up with that.
constexpr int64_t kStreamAhead = 4096;
// The same for lists of edges, which may be checked a block before their rows are read.
constexpr int64_t kListAhead = 4 * kBlock + 512;
// Entries past the end of a list that may be read. As many rows cover the latency of memory.
constexpr int kAhead = 32;
constexpr int kListSlack = 64;       // The same for the lists of an EdgeReader, which sweeps read.
constexpr int kFewestRowsAhead = 4;  // However wide they are.
// With AVX2, the processor follows a stream of rows this long better than it follows so many hints.
// With AVX-512, hints take a fifth off the time of any row that fits in the registers.
#ifdef __AVX512F__
constexpr int kStreamedRowBytes = INT32_MAX;
#else
constexpr int kStreamedRowBytes = 256;
#endif

// Totals this wide would wait to be stored, so a sweep asks for their place so many rows early.
constexpr int kHintedTotalBytes = 256, kTotalsAhead = 8;

// A table this small is read from the second cache, whose latency the processor hides by itself.
constexpr int64_t kCachedTableBytes = 1 << 19;

// Rows of a larger table are prefetched into the first cache, which an EPYC with AVX-512 lets wait
// for many more lines at once than an older one or a Xeon does. To stop at the second cache was up
// to half as slow again.
#ifdef __AVX512F__
inline bool waits_for_many_lines() { return !__builtin_cpu_is("intel"); }
constexpr int64_t kSweptListAhead = kListAhead;
#else
constexpr bool waits_for_many_lines() { return false; }
// A sweep reads its lists only once, and rows soon push an early line out of the first cache.
constexpr int64_t kSweptListAhead = 1024;
#endif
// Past the first size, a row's last line is worth a hint of its own. Past the second, rows often
// come from memory, or miss the TLB.
constexpr int64_t kFarTableBytes = 3 << 20, kRemoteTableBytes = 8 << 20;

// How many rows early a loop asks for those of a table, or 0 if it need not.
inline int rows_ahead_in(int64_t table_bytes, int row_bytes) {
  if (!waits_for_many_lines()) return table_bytes <= kCachedTableBytes ? 0 : kAhead / 2;
  // That processor looks far enough ahead by itself in a loop over the narrowest rows.
  if (table_bytes <= (row_bytes <= 32 ? 4 : 1) * kCachedTableBytes) return 0;
  const int bytes = table_bytes <= kRemoteTableBytes ? 4096 : 8192;
  return std::clamp(bytes / row_bytes, kAhead / 2, kListSlack);
}
// A dot product or a scatter may wait for two rows at each edge, so it asks later.
inline int rows_ahead_of_pair(int64_t table_bytes, int row_bytes) {
  const int rows = std::min(rows_ahead_in(table_bytes, row_bytes), kAhead);
  return row_bytes <= 512 || waits_for_many_lines() ? rows : rows / 2;
}

// ---- Registers

// Totals of one tile, which leaves a few registers for a term and its weight.
#ifdef __AVX512F__
constexpr int kVectorsInRegisters = 16;
#elif defined(__AVX2__)
constexpr int kVectorsInRegisters = 14;
#else
constexpr int kVectorsInRegisters = 8;
#endif
// The most of them that the usual sum holds for a stream of rows. Wider ones are added in memory.
#ifdef __AVX512F__
constexpr int kStreamedVectors = kVectorsInRegisters;
#else
constexpr int kStreamedVectors = 8;
#endif
// A vector of 64 bytes that is not aligned always spans two cache lines. So a row of up to this
// many ends with half of one, if that is enough.
#ifdef __AVX512F__
constexpr int kHalvedVectors = 5;
#else
constexpr int kHalvedVectors = 0;
#endif
constexpr int kProbedVectors = 8;  // The same for a sweep that computes a factor.
// Dot products and scatters are unrolled for rows of up to this many vectors. On far rows, a loop
// over the vectors took over twice as long.
constexpr int kUnrolledVectors = 8;
// The same for a dot product with one head, of which there are fewer cases to compile.
constexpr int kLoneHeadVectors = 16;
// Of a run's own row, and of its totals if it has any, this many vectors stay in registers. A sweep
// that needs both takes up to kPairedVectors of each at once.
#ifdef __AVX512F__
constexpr int kHeldVectors = 28;
#else
constexpr int kHeldVectors = 12;
#endif
constexpr int kPairedVectors = 12;
// To hold a row repays the branch at the end of a run of more edges than this.
constexpr int kHeldRun = 4;
// Its products wait to be folded until there are so many.
constexpr int kFoldedProducts = 64;
// With AVX2, a scatter takes more, so as to reach kWidthToSort.
#if defined(__AVX2__) && !defined(__AVX512F__)
constexpr int kScatteredVectors = 12;
#else
constexpr int kScatteredVectors = kUnrolledVectors;
#endif
// Up to this many bytes in a row, a loop's own branches are a good part of its time. So the usual
// sums and dot products take several edges in each turn.
constexpr int kUnrolledRowBytes = 128;
// Past this many groups, a narrow scatter does better to ask for each total and count early.
constexpr int64_t kUnrolledGroups = 1 << 17;
// Narrower heads are weighed in a buffer: a vector has too many of them, or a loop over heads has
// too little to do in each.
constexpr int kNarrowestHead = 2, kNarrowestLoopedHead = 8;
constexpr int kNarrowestHeads = 2 * kNarrowestHead;  // The columns of a row that has several.

// ---- Matrix products

// A tile's totals, a row of the panel and one factor fill the registers.
#ifdef __AVX512F__
constexpr int kTileRows = 6, kTileVectors = 4;
#else
constexpr int kTileRows = 6, kTileVectors = 2;
#endif
// A panel this deep takes at most half of the first cache.
constexpr int kPanelDepth = 128 / kTileVectors * 2;
// Rows in a task. They repay the copying of their matrix, and stay in the second cache.
constexpr int64_t kProductRows = 80 * kTileRows;

// ---- Threads

// Elements that are worth a task of their own: some tens of microseconds, which a wake-up costs.
constexpr int64_t kTaskElements = 1 << 16;
// What an edge costs besides its elements, if its row is gathered.
constexpr int64_t kGatherCost = 3;
// What a job costs before its first element, in elements.
constexpr int64_t kJobOverhead = 256;
// Jobs this large are split among the threads, unless each thread can have kJobsPerThread whole.
constexpr int64_t kLargeJob = 16 * kTaskElements, kJobsPerThread = 4;
// A few tasks for each thread even out their work, and each has something to set up.
constexpr int64_t kTasksPerThread = 8, kFewestTaskEdges = 16;
// A comparison in a selection, or a division, costs about as much as this many additions.
constexpr int64_t kSelectionCost = 16;
// Up to this many best items, to pass each item by them all costs less than to sort the edges.
constexpr int64_t kDeepestStream = 16;
// The owners of a scan's shuffled rows would write to the same cache lines, unless rows are this
// wide. One thread is then up to three times as fast, until the states are so many.
constexpr int64_t kOwnedRowBytes = 64, kLoneSumBytes = 8 << 20, kLoneProductBytes = 16 << 10;

// ---- Sorted edges

// A chunk leaves two partial rows to be joined by one thread, so chunks are neither tiny nor many.
constexpr int64_t kFewestChunkEdges = 256, kMostChunks = 128;
// Under a quarter of the usual size is not worth another, for which a thread might have to wake.
constexpr int64_t count_chunks(int64_t edges, int64_t usual) {
  return std::max<int64_t>(1, (edges + usual * 3 / 4) / usual);
}
// One thread reads the first edge of every chunk, and asks for it this early.
constexpr int64_t kChunksAhead = 8;
// This many groups cost as much to fill as one edge to add. Past that, the fill is the work.
constexpr int64_t kGroupsPerEdge = 4;
// Runs this short end in a mispredicted branch too often, and narrow rows do better with a store at
// each edge. Unless they are very narrow, their totals must stay in the last cache.
constexpr int64_t kShortRun = 8, kShortRunTotals = 1 << 21, kShortRowBytes = 128;
constexpr int64_t short_run(int64_t row_bytes, int64_t groups) {
  if (row_bytes <= 32) return kShortRun;
  const bool cached = groups * row_bytes <= kShortRunTotals * int64_t{sizeof(float)};
  return row_bytes <= kShortRowBytes && cached ? kShortRun / 2 : 0;
}
// Rows of one vector this narrow, if they are not gathered, have a quicker loop with such stores.
// It pays for longer runs, except beside the loop for scalars, which has few branches.
constexpr int64_t kDenseRowBytes = 32;
constexpr int64_t short_dense_run(int64_t width, int64_t row_bytes) {
  return width == 1 ? 5 : row_bytes < kDenseRowBytes ? 2 * kShortRun : kShortRun;
}
// The same for a scatter whose work threads share. Scalars have a loop with few branches.
constexpr int64_t short_shared_run(int64_t width, int64_t element_bytes) {
  return width == 1 ? 1 : width * element_bytes <= 32 ? 4 : 2;
}
// Up to this width, to write an empty row's neighbours twice costs less than to find the gaps.
constexpr int64_t kRefilledWidth = 32;

// From this many edges for each group, there are so few gaps that to find them costs less.
constexpr int64_t kDirectRun = 2;

// ---- Buckets

// A sort's bucket has about this many edges, so that they and their sorted lists fit in the second
// cache. With few buckets, or few groups in one, an edge would often wait for the last one's place.
// With many, their places would leave the first cache.
constexpr int64_t kBucketEdges = 1 << 13, kBucketGroups = 128, kFewestBuckets = 64,
                  kMostBuckets = 1024;
// A batch's lists stay in the second cache, unless each bucket would get too short a share of them.
constexpr int64_t kFewestBatchEdges = 1 << 14, kShareEdges = 256;

// ---- Sorted copies

// The widths from which a sort and a sorted reduction cost less than a scatter, whose cost grows as
// its totals leave the caches. With cached totals it takes more, and with the fewest it never pays,
// unless a gather's sort is known.
struct SortThreshold {
  int64_t fewest_totals, cached_totals, cached_width, width, far_totals, far_width;
  // In place of `width`, for at most kCachedEdges edges with no weight, and with one of four bytes.
  int64_t plain_width, weighted_width;
};
// A scatter waits for its rows as well as its totals, unless they are read in turn, or the other
// end is in order and keeps to a few. Its time jumps with each cache line that its rows reach into.
constexpr SortThreshold kSortStreamed{1 << 19, 1 << 21, 96, 48, 1 << 22, 32, 48, 48};
#ifdef __AVX512F__
constexpr SortThreshold kSortGathered{1 << 17, 1 << 19, 33, 32, 1 << 21, 16, 17, 25};
constexpr SortThreshold kSortNear{1 << 18, 1 << 18, 48, 48, 1 << 22, 32, 33, 48};
#else
constexpr SortThreshold kSortGathered{1 << 17, 1 << 19, 64, 32, 1 << 21, 16, 17, 25};
constexpr SortThreshold kSortNear{1 << 18, 1 << 20, 80, 64, 1 << 22, 32, 40, 48};
#endif
// Past so many edges, or half as many with a weight, lists leave the last cache, and to sort again
// is quicker than to follow a known sort. Past so many, a sort also takes twice the width unless
// its totals are far, but at most kWidthToSort. It always takes that for rows that were read in
// turn.
constexpr int64_t kCachedEdges = 1 << 21, kWidthToSort = 96;
// With fewer edges for each group, a scatter meets each total seldom. A sort then pays only for far
// totals, at twice the width, and never with under half as many edges.
constexpr int64_t kRunToCopy = 4;
// An edge's several weights are found after the sort. So many bytes of them cost as much as it did.
constexpr int64_t kCopiedBytes = 8;
// Dot products are taken in order from rows of this many bytes, or half as many if the two tables
// are beyond the last cache.
constexpr int64_t kDotRowBytes = 512, kFarDotBytes = 16 << 20;
// An edge's results are moved back only if they are few for its width.
constexpr int64_t most_moved_bytes(int64_t width) { return 12 + width / 4; }
// The widths from which it pays to sort edges, and to move their results back, for one pass that
// gives both of a gather's gradients. It takes more where the ids are in order, since their dot
// products are then cheap as they are.
struct PairThreshold {
  int64_t width, far_totals, far_width, width_per_head;
};
constexpr PairThreshold kPairShuffled{48, 1 << 21, 32, 8}, kPairNear{128, 1 << 23, 64, 16};
// An entry of a list that is read through a sort costs as much as this many elements, and is asked
// for this many entries early, or twice as many by a processor that waits for many lines.
constexpr int64_t kEntryCost = 4, kEntriesAhead = 64;

// ---- Packed panels

// A table is packed if it is larger than this, and its mean row is read so often. The first two
// are beyond the last cache. The third is not, but much more of a panel is in the second cache.
struct PackThreshold {
  int64_t table_bytes, reads;
};
// With AVX-512, more rows are on their way at once, so the table itself is read faster. Up to
// kWidelyPackedRows rows get the wider panels.
#ifdef __AVX512F__
constexpr PackThreshold kPackThresholds[] = {{40 << 20, 8}, {22 << 20, 32}, {8 << 20, 64}};
constexpr int64_t kWidelyPackedRows = 1 << 16;
#else
constexpr PackThreshold kPackThresholds[] = {{40 << 20, 8}, {22 << 20, 16}, {8 << 20, 64}};
constexpr int64_t kWidelyPackedRows = 1 << 15;
#endif
// Edges that favour a few rows, or those near each other, find them in the cache as it is, and
// panels took up to twice as long. So a stretch of half as many edges as there are rows must meet
// this share of the rows. Uniform edges meet 0.39, and those of a power law 0.16.
constexpr double kPackedSpread = 0.2;
// The bytes of a panel's row, or 0 if none would stay in the last cache. Each panel reads the lists
// again, so they are narrow only where they must be.
constexpr int64_t packed_row_bytes(int64_t rows) {
  return rows <= kWidelyPackedRows ? 256 : rows <= 1 << 17 ? 128 : 0;
}

// A table that the second cache cannot hold is copied only to align its rows, up to this size. That
// must save a line for every so many that are still read, and so many for each that a thread
// copies.
constexpr int64_t kMostAlignedBytes = 4 << 20, kReadPerSaved = 6, kSavedPerCopied = 8;

// ---- Scattered edges

// Rows of up to one cache line have loops of their own.
constexpr int kNarrow = 16;
// Totals that stay in a core's second cache, and need no prefetch.
constexpr int64_t kCachedBytes = 1 << 20;
// Others are asked for this many rows early, while narrow rows are read in turn.
inline int far_totals_ahead() { return waits_for_many_lines() ? kListSlack : kAhead; }
// Up to this many bytes of consecutive rows are in the last cache, and hints only slow them.
constexpr int64_t kCachedStreamBytes = 8 << 20;
// A part costs a pass over all the groups. Two pay from this many edges for each group, and each
// further one takes kEdgesPerPart more. Narrow rows are hard to share in any other way.
constexpr int64_t edges_for_parts(int64_t width, int64_t groups) {
  return width <= 8 && groups * width <= 1 << 20 ? 3 : 4;
}
constexpr int64_t kMostParts = 16, kEdgesPerPart = 16;
// The elements in a part. The second comes sooner, by what an edge costs besides its elements.
constexpr int64_t kPartElements = 2 * kTaskElements, kScatterCost = 8;
// An owner keeps only its share of the totals in cache, but skips rows as it reads. That pays from
// this many totals, for rows of at least this width.
struct OwnerThreshold {
  int64_t width, totals;
};
constexpr OwnerThreshold kOwnerThresholds[] = {{256, 1 << 18}, {64, 1 << 21}};
// So few groups do not share counts, since each edge would wait for the last one's.
constexpr int64_t kFewGroups = 256;
// With more groups than this for each edge, it pays to start from the fill and count nothing.
constexpr int64_t kGroupsForPrefill = 2;
// After this many edges for each group, all but one edge in twenty find theirs begun.
constexpr int64_t kEdgesToMeetGroup = 3;
// Scalars are totalled in double up to a group for every kEdgesForCell edges, within these bounds:
// the fewest fit in the first cache, and the most in the second.
constexpr int64_t kEdgesForCell = 2, kFewestDoubleCells = 1 << 11, kMostDoubleCells = 1 << 18;
// Rows of up to seven columns take longer to merge, so each group needs more edges. Past so many
// bytes of cells, two parts leave the last cache.
constexpr int64_t kEdgesForWideCell = 6, kMostCellBytes = 4 << 20;

}  // namespace jsegment
