// The device code, unchanged. It is built once for each pair of TOTAL and PROBE, with the name
// `jsegment` defined to something else each time.
#include "cuda/dot.h"
#include "cuda/map.h"
#include "cuda/scattered.h"
#include "cuda/small.h"
#include "cuda/sorted.h"
