// Turns a failed <<<...>>> launch into an exception. Include <pinflow.hpp> instead.
//
// Such a launch returns nothing, so a program that forgot to check it would download memory that no
// kernel wrote. Every other way to launch returns a status, and needs no help.
#pragma once

#include "error.hpp"

namespace pinflow::detail {

#ifdef __CUDACC__

/// Calls `launch`, and throws if that leaves a new error in the CUDA runtime. An error that was
/// there before belongs to other code, and stays for that code to find.
template <class Launch> void checking_launches(Launch launch) {
    const cudaError_t before = cudaPeekAtLastError();
    launch();
    const cudaError_t after = cudaPeekAtLastError();
    if (after == cudaSuccess || after == before) return;
    throw Error(PINFLOW_CALLBACK, std::string("a kernel launch or another CUDA call failed: ") +
                                      cudaGetErrorString(cudaGetLastError()));
}

#else

template <class Launch> void checking_launches(Launch launch) { launch(); }

#endif

} // namespace pinflow::detail
