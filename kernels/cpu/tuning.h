// Every threshold of the CPU kernels, with its reason. Those that order additions depend on shapes
// alone, so that the bits do not depend on the threads. vectors/ has what depends on the processor.
#pragma once

#include <cstdint>

namespace jsegment {

// ---- Buffers. A task's few lists and buffers stay in L1 together.

constexpr int kBlock = 1024;     // Edges in a block.
constexpr int kPanel = 512;      // Columns in a job.
constexpr int kElements = 2048;  // Elements in a buffer.
// Edges that are swept where they lie. To start a block costs as much as a hundred narrow rows.
constexpr int kLongBlock = 8 * kBlock;
// Every list and buffer may be read this many entries past its end.
constexpr int kSlack = 64;

// ---- Accuracy

// No sum of float32 is a longer chain of roundings than this and a few more, which keeps it within
// 1e-5 of the sum of its terms' magnitudes.
constexpr int kLap = 128;
// Sorted rows are summed in pieces of this many, and those of a block are then added.
constexpr int kPiece = 16;
static_assert(kPiece + kBlock / kPiece <= kLap);

// ---- Caches

// What a core can count on.
constexpr int64_t kL2Bytes = 1 << 20, kL3Bytes = 8 << 20;
// Prefetch distance in a sequential read. The kernels take turns on several streams, a block at a
// time, and the hardware's prefetcher does not keep up with that.
constexpr int64_t kStreamAhead = 4096;
// Prefetch distance in a list of rows that are in L3, and at most for narrow rows beyond it.
constexpr int kRowsAhead = 16, kFarRowsAhead = 64;
static_assert(kFarRowsAhead <= kSlack, "a prefetch reads its row's number from the list");

// ---- Unrolling

// Rows of up to one cache line of floats have loops of their own.
constexpr int kNarrow = 16;
// A loop is unrolled over up to this many vectors of a row. On rows beyond the caches, a loop over
// the vectors takes over twice as long.
constexpr int kUnrolledVectors = 8;
// Up to this many bytes in a row, a loop's own branches matter, so it takes several edges a turn.
constexpr int kUnrolledRowBytes = 128;
// Narrower heads are weighed in a buffer, unless the whole row is unrolled.
constexpr int kNarrowestLoopedHead = 8;
// Up to this width, to write an empty row's neighbours twice costs less than to find the gaps.
constexpr int64_t kRefilledWidth = 32;

// ---- Threads

// Elements that are worth a task of their own: some tens of microseconds, which a wake-up costs.
constexpr int64_t kTaskElements = 1 << 16;
// In elements: to follow an entry of a list, to start a job, and a selection or a division.
constexpr int64_t kEdgeCost = 4, kJobCost = 256, kSelectionCost = 16;
// Jobs this large are split among the threads, unless there are enough to go round.
constexpr int64_t kLargeJob = 16 * kTaskElements;
// A few tasks for each thread even out their work.
constexpr int64_t kTasksPerThread = 8;
// A chunk of sorted edges leaves two partial rows for one thread to join, so they are few.
constexpr int64_t kFewestChunkEdges = 256, kMostChunks = 128;
// A scatter's private totals cost a pass over all the groups. Two pay from kFewEdges edges for each
// group, and each further one takes kEdgesPerPart more.
constexpr int64_t kMostParts = 16, kEdgesPerPart = 16;
// From this width, threads do better to split the groups of totals that overflow the cache.
constexpr int64_t kOwnedWidth = 64;
// Rows of a matrix product in a task. They repay the copying of their matrix, and stay in L2.
constexpr int64_t kProductRows = 480;

// ---- Edges for each group

// With fewer, a pass over the groups is a good part of the work.
constexpr int64_t kFewEdges = 4;
// With fewer, the mispredicted branch at the end of each run costs narrow rows more than a scatter.
constexpr int64_t kShortRun = 8;
// Up to so many groups, an edge often waits for the store of the one before it.
constexpr int64_t kFewGroups = 256;

// ---- Sorting

// From this width, to sort the edges and sweep costs less than to scatter into totals beyond L2.
// The second is for edges whose rows a scatter would read in order.
constexpr int64_t kSortedWidth = 32, kSortedStreamWidth = 48;
// Up to so many edges, lists stay in L3, and to follow a known sort is quicker than to sort again.
constexpr int64_t kFollowedEdges = 1 << 21;
// A bucket has about this many edges, so that they and their sorted lists fit in L2. With few
// buckets, an edge would often wait for the last one's place. With many, the places would leave L1.
constexpr int64_t kBucketEdges = 1 << 13, kFewestBuckets = 64, kMostBuckets = 1024;
// Up to this many best items, to pass each item by them all costs less than to sort the edges.
constexpr int64_t kDeepestStream = 16;

// ---- Packing

// A table beyond L3 is gathered from a packed copy if its mean row is read so often, or an eighth
// as often if it is four times that size. A packed row has up to so many bytes.
constexpr int64_t kPackedReads = 64, kPackedRowBytes = 256;
// Half as many edges as there are rows must meet this share of the rows, or the cache holds the
// popular ones as it is. Uniform edges meet 0.39, and those of a power law 0.16.
constexpr double kPackedSpread = 0.2;

// ---- Tapes. jsegment/_programs/cost.py has what their compiler decides.

// A short tape takes several chunks of rows at once, which repays the decoding and hides latency.
constexpr int64_t kTapeSlotsBytes = 24 << 10, kMostTapeChunks = 8;
// A larger matrix does not stay in L2 beside the slots, and so is prefetched.
constexpr int64_t kFarMatrixBytes = kL2Bytes / 2;
// Up to so many runs of one id in a chunk, to fold each across the lanes is ahead of a transpose.
constexpr int kFoldedWideRuns = 2, kFoldedNarrowRuns = 6;
// A total carries after so many additions. Each may be the sum of a chunk of up to 32 rows.
constexpr int kTapeLap = kLap - 32;
// Tasks take turns at each stripe of the totals. With few threads, one stripe saves sorting by it.
constexpr int64_t kThreadsPerStripe = 2, kMostStripes = 32, kStripeBytes = 1024;
// Totals are cleared in pieces of this size, and by one thread if that is all.
constexpr int64_t kClearedBytes = 256 << 10;

}  // namespace jsegment
