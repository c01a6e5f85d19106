# The tests, built against an installed pinflow as a user's program is. See ../../../.ci/c.
cmake_minimum_required(VERSION 3.18)
project(pinflow_tests C CXX)
include(../examples/setup.cmake)
find_package(Threads REQUIRED)

add_executable(c_api c_api.c)
target_link_libraries(c_api PRIVATE pinflow::static)
add_test(NAME c_api COMMAND c_api)

if(OpenCL_FOUND)
  add_program(cpp_api_opencl cpp_api.cpp OpenCL::OpenCL Threads::Threads)
endif()
if(CMAKE_CUDA_COMPILER)
  add_cuda_twin(cpp_api_cuda cpp_api.cpp Threads::Threads)
endif()
