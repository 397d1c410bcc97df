// The emulated machine, as the stand-ins for the driver and for XLA both see it.
#pragma once

struct CUctx_st {
  int capability;
};

struct CUstream_st {
  CUctx_st context;
};

// The stream of the GPU that the tests have chosen.
CUstream_st* chosen_stream();
