// pinflow for C++17: move-only owners over pinflow.h, with exceptions for errors.
//
// Objects may be destroyed in any order, and used from any thread. A use that conflicts with
// another throws an Error with the status PINFLOW_BUSY. Moving or destroying an object while
// another thread uses it is a race, as for any C++ object.
#pragma once

#include "pinflow/allocators.hpp"
#include "pinflow/buffer.hpp"
#include "pinflow/device.hpp"
#include "pinflow/ends.hpp"
#include "pinflow/feed.hpp"
#include "pinflow/pipeline.hpp"
#include "pinflow/shared.hpp"
#include "pinflow/trace.hpp"
