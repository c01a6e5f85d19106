# The examples, as a project of their own:
#     cmake -S . -B build -DCMAKE_PREFIX_PATH=PREFIX && cmake --build build && ctest --test-dir build
cmake_minimum_required(VERSION 3.18)
project(pinflow_examples C CXX)
include(setup.cmake)

add_program(upload_rate upload_rate.c)

if(CMAKE_CUDA_COMPILER)
  add_program(halve_images halve_images.cu)
endif()

if(OpenCL_FOUND)
  add_program(zero_copy_vec zero_copy_vec.cpp OpenCL::OpenCL)
  add_program(push_frames push_frames.c OpenCL::OpenCL)
endif()

foreach(name random_access overwrite projections refill)
  if(OpenCL_FOUND)
    add_program(${name}_opencl ${name}.cpp OpenCL::OpenCL)
  endif()
  if(CMAKE_CUDA_COMPILER)
    add_cuda_twin(${name}_cuda ${name}.cpp)
  endif()
endforeach()
