# The host side of the CUDA kernels. It carries the device code as text, for NVRTC.
set(DEVICE_HEADERS call.h cuda/arguments.h cuda/arithmetic.h cuda/dot.h cuda/map.h cuda/memory.h
    cuda/run.h cuda/scattered.h cuda/small.h cuda/sorted.h cuda/target.h cuda/terms.h
    cuda/tuning.h cuda/work.h)
set(ENTRIES "")
foreach(name IN LISTS DEVICE_HEADERS)
  file(READ "${PROJECT_SOURCE_DIR}/${name}" text)
  string(APPEND ENTRIES "{\"${name}\", R\"header(${text})header\"},\n")
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${PROJECT_SOURCE_DIR}/${name}")
endforeach()
file(CONFIGURE OUTPUT device_headers.inc CONTENT "@ENTRIES@" @ONLY)

# Not libcuda.so, which is the driver's name.
add_library(gpu_cuda MODULE handlers.cc)
set_target_properties(gpu_cuda PROPERTIES PREFIX lib SUFFIX .so)
target_include_directories(gpu_cuda PRIVATE "${CMAKE_CURRENT_BINARY_DIR}")
target_link_libraries(gpu_cuda PRIVATE ${CMAKE_DL_LIBS})
install(TARGETS gpu_cuda DESTINATION jsegment/_lib)
