# Finds pinflow and whichever of OpenCL and CUDA are there. Each program is also a test.
find_package(pinflow 0.1 REQUIRED)
find_package(OpenCL)

include(CheckLanguage)
check_language(CUDA)
if(CMAKE_CUDA_COMPILER)
  enable_language(CUDA)
else()
  message(STATUS "No CUDA compiler: the CUDA programs are left out")
endif()

set(CMAKE_C_STANDARD 99)
set(CMAKE_C_EXTENSIONS OFF)
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CUDA_STANDARD 17)
# So that warnings in pinflow's headers show.
set(CMAKE_NO_SYSTEM_FROM_IMPORTED ON)
enable_testing()

function(add_program name source)
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE pinflow::pinflow ${ARGN})
  add_test(NAME ${name} COMMAND ${name})
endfunction()

# Compiles a C++ source as CUDA too. CMake gives each file one language, so another includes it.
function(add_cuda_twin name source)
  file(GENERATE OUTPUT ${name}.cu CONTENT "#include \"${CMAKE_CURRENT_SOURCE_DIR}/${source}\"\n")
  add_program(${name} ${CMAKE_CURRENT_BINARY_DIR}/${name}.cu ${ARGN})
endfunction()
