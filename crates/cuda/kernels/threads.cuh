// What threads do together, on every card from Ampere on.
#pragma once

DEVICE int ceil_div(int a, int b) { return (a + b - 1) / b; }
DEVICE int lane_index() { return threadIdx.x % 32; }
// The shuffle tells the compiler that the value is the same across the warp.
DEVICE int warp_index() {
  return __shfl_sync(~0u, threadIdx.x / 32, 0);
}
DEVICE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

#define KERNEL(threads, blocks) \
  extern "C" __global__ void __launch_bounds__(threads, blocks) NAME(const __grid_constant__ Params p)

// On Hopper a kernel starts while the one before it still runs. Until it has waited it may only read constants.
// Every kernel must wait, so that the end of one implies the end of all before it.
DEVICE void allow_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}
DEVICE void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}
DEVICE void begin() { allow_next_kernel(), await_previous_kernel(); }

// The block's dynamic shared memory as a T. The host reads its size from `shared_bytes`.
template <class T> DEVICE T& dynamic_shared() {
  static_assert(sizeof(T) <= (__CUDA_ARCH__ == 900 ? 227 : 99) * 1024);
  extern __shared__ __align__(1024) u8 shared_memory[];
  return *reinterpret_cast<T*>(shared_memory);
}
#define USES_SHARED(T) extern "C" __device__ const int shared_bytes = sizeof(T)

// Folds each of some values over groups of LANES neighbouring threads, all of which get the results.
// Calls that may be in flight together need different SITEs.
template <int LANES, int SITE, int COUNT, class Fold> DEVICE void across(float (&values)[COUNT], Fold fold) {
  const auto shuffle = [&](int lanes) {
    UNROLL for (int distance = lanes / 2; distance > 0; distance /= 2) {
      UNROLL
      for (float& value : values)
        value = fold(value, __shfl_xor_sync(~0u, value, distance));
    }
  };
  shuffle(LANES < 32 ? LANES : 32);
  if constexpr (LANES > 32) {
    constexpr int WARPS = LANES / 32;
    __shared__ float partial[COUNT][32];
    UNROLL for (int i = 0; i < COUNT; ++i)
      if (lane_index() == 0) partial[i][threadIdx.x / 32] = values[i];
    __syncthreads();
    UNROLL for (int i = 0; i < COUNT; ++i)
      values[i] = partial[i][threadIdx.x / LANES * WARPS + lane_index() % WARPS];
    shuffle(WARPS);
  }
}
template <int LANES, int SITE> DEVICE float sum_across(float value) {
  float values[1] = {value};
  across<LANES, SITE>(values, [](float a, float b) { return a + b; });
  return values[0];
}
template <int LANES, int SITE> DEVICE float max_across(float value) {
  float values[1] = {value};
  across<LANES, SITE>(values, [](float a, float b) { return larger(a, b); });
  return values[0];
}

// Leaves the first fault of a call for the host: which check failed, and on what value.
DEVICE void report_fault(i64* fault, int check, i64 value) {
  if (atomicCAS((u64*)fault, 0, check) == 0) fault[1] = value;
}

// An index that may count from the end. One that is out of range is reported, and reads entry 0.
DEVICE i64 checked_index(i64 index, i64 size, i64* fault, int check) {
  if (index >= -size && index < size) return index < 0 ? index + size : index;
  report_fault(fault, check, index);
  return 0;
}

// Where the element at a row-major position lies, in an array with these strides.
template <int RANK> DEVICE i64 offset_of(u32 position, const i64 (&sizes)[RANK], const i64 (&strides)[RANK]) {
  i64 offset = 0;
  UNROLL for (int axis = RANK - 1; axis > 0; --axis) {
    offset += position % u32(sizes[axis]) * strides[axis];
    position /= u32(sizes[axis]);
  }
  return offset + position * strides[0];
}
