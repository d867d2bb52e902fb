set(families dense gaussian low_rank sparse bands toeplitz recurrences likelihood smoother posterior)
list(TRANSFORM families APPEND .cpp)

# Only this needs jaxlib's headers, so the rest is not compiled again when their folder moves.
add_library(entry OBJECT entry.cpp)
target_include_directories(entry SYSTEM PRIVATE ${XLA_HEADERS})
add_library(shared OBJECT call.cpp analysis.cpp)
set(objects $<TARGET_OBJECTS:entry> $<TARGET_OBJECTS:shared>)

# The kernels for vectors of this many bytes, compiled with the flags that follow.
macro(add_kernels bytes)
  add_library(vectors${bytes} OBJECT kernel.cpp algebra.cpp ${families})
  target_compile_definitions(
    vectors${bytes} PRIVATE TANGENTS_VECTORS=vectors${bytes} TANGENTS_VECTOR_BYTES=${bytes})
  target_compile_options(vectors${bytes} PRIVATE ${ARGN})
  list(APPEND objects $<TARGET_OBJECTS:vectors${bytes}>)
endmacro()

# The linker keeps the first copy of a function of the standard library, which every caller must be
# able to run. So the narrowest vectors come first.
add_kernels(16)
check_cxx_symbol_exists(__x86_64__ "" IS_X86_64)
if(IS_X86_64)
  add_kernels(32 -mavx2 -mfma)
  add_kernels(64 -mavx2 -mfma -mavx512vl -mavx512dq)
  target_compile_definitions(entry PRIVATE TANGENTS_HAS_WIDE_VECTORS)
endif()

add_library(_kernels MODULE ${objects})
target_link_libraries(_kernels PRIVATE Threads::Threads)
# Python never imports it, but finds it as it would find a module.
set_target_properties(_kernels PROPERTIES PREFIX "" SUFFIX ${module_suffix})
install(TARGETS _kernels LIBRARY DESTINATION tangents)
