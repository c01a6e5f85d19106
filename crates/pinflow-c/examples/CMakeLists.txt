# The examples, as a project of their own:
#     cmake -S . -B build -DCMAKE_PREFIX_PATH=PREFIX && cmake --build build && ctest --test-dir build
cmake_minimum_required(VERSION 3.18)
project(pinflow_examples C CXX)
include(setup.cmake)

add_program(upload_rate upload_rate.c)

if(OpenCL_FOUND)
  add_program(zero_copy_vec zero_copy_vec.cpp OpenCL::OpenCL)
  add_program(push_frames push_frames.c OpenCL::OpenCL)
  add_program(overwrite_opencl overwrite.cpp OpenCL::OpenCL)
endif()

if(CMAKE_CUDA_COMPILER)
  add_program(random_access random_access.cu)
  add_program(refill refill.cu)
  add_cuda_twin(overwrite_cuda overwrite.cpp)
endif()
