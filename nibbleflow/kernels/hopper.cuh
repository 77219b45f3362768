// The Hopper instructions that the kernels share. Addresses of 32 bits are in shared memory.

typedef unsigned int u32;

// Wait for the previous kernel to finish, and let the next one be launched (programmatic dependent launch).
__device__ __forceinline__ void pdl_wait() {
  asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory");
}

__device__ __forceinline__ u32 round_to_bf16x2(float low, float high) {
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

__device__ __forceinline__ float fast_exp2(float value) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}

__device__ __forceinline__ float fast_reciprocal(float value) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}

__device__ __forceinline__ u32 shared_address(const void* pointer) { return (u32)__cvta_generic_to_shared(pointer); }

__device__ __forceinline__ void barrier_init(u32 barrier, int arrivals) {
  asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals));
}

__device__ __forceinline__ void barrier_wait(u32 barrier, u32 parity) {
  asm volatile("{.reg .pred done; again: mbarrier.try_wait.parity.shared.b64 done, [%0], %1; @!done bra again;}"
               ::"r"(barrier), "r"(parity) : "memory");
}

__device__ __forceinline__ void barrier_arrive_if(bool condition, u32 barrier) {
  asm volatile("{.reg .pred p; setp.ne.u32 p, %1, 0; @p mbarrier.arrive.shared.b64 _, [%0];}"
               ::"r"(barrier), "r"((u32)condition) : "memory");
}

__device__ __forceinline__ void barrier_arrive_expecting(u32 barrier, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

__device__ __forceinline__ void barrier_arrive_after_copies(u32 barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(barrier) : "memory");
}

constexpr unsigned long long EVICT_NORMAL = 0x1000000000000000ull, EVICT_FIRST = 0x12F0000000000000ull;

__device__ __forceinline__ void copy_bulk(u32 target, const void* source, u32 bytes, u32 barrier, unsigned long long policy) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;"
               ::"r"(target), "l"(source), "r"(bytes), "r"(barrier), "l"(policy) : "memory");
}

__device__ __forceinline__ void copy_16_or_zero(u32 target, const void* source, bool in_bounds) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(target), "l"(source), "r"(in_bounds ? 16 : 0) : "memory");
}

// The same, for bytes that are read once and should not push others out of the L2 cache.
__device__ __forceinline__ void copy_16_once_or_zero(u32 target, const void* source, bool in_bounds) {
  asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2, %3;"
               ::"r"(target), "l"(source), "r"(in_bounds ? 16 : 0), "l"(EVICT_FIRST) : "memory");
}

__device__ __forceinline__ void copy_4(u32 target, const void* source) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(target), "l"(source) : "memory");
}

__device__ __forceinline__ void store_16_if(bool condition, void* target, uint4 value) {
  asm volatile("{.reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.v4.u32 [%1], {%2, %3, %4, %5};}"
               ::"r"((u32)condition), "l"(target), "r"(value.x), "r"(value.y), "r"(value.z), "r"(value.w));
}

__device__ __forceinline__ void store_transposed(u32 row, u32 a, u32 b, u32 c, u32 d) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};"
               ::"r"(row), "r"(a), "r"(b), "r"(c), "r"(d) : "memory");
}

template <int BLOCKS>
__device__ __forceinline__ void synchronize_cluster() {
  if (BLOCKS > 1) asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
  else __syncthreads();
}

// Write to the same place in the shared memory of the cluster's first block, and count the bytes on its barrier.
__device__ __forceinline__ void send_to_first_block(u32 target, float value, u32 barrier) {
  asm volatile("{.reg .u32 t, b; mapa.shared::cluster.u32 t, %0, 0; mapa.shared::cluster.u32 b, %2, 0;"
               "st.async.shared::cluster.mbarrier::complete_tx::bytes.f32 [t], %1, [b];}"
               ::"r"(target), "f"(value), "r"(barrier) : "memory");
}

// Multiply 16 rows of weights by 8 tokens, whose inputs for this lane are `low` and `high`.
__device__ __forceinline__ void mma(float (&acc)[4], const u32 (&operand)[4], u32 low, u32 high) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(acc[0]), "+f"(acc[1]), "+f"(acc[2]), "+f"(acc[3])
      : "r"(operand[0]), "r"(operand[1]), "r"(operand[2]), "r"(operand[3]), "r"(low), "r"(high));
}

// Build wgmma's descriptor for rows of 128 bytes, whose 16-byte chunks are permuted by the row modulo 8.
// A transposed operand that is wider than such a row goes on `panel_bytes` later.
__device__ __forceinline__ unsigned long long swizzled_descriptor(u32 address, u32 panel_bytes = 16) {
  return (address >> 4 | panel_bytes << 12) | (64ull << 32 | 1ull << 62);
}

__device__ __forceinline__ void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ __forceinline__ void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int MAX_PENDING>
__device__ __forceinline__ void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(MAX_PENDING) : "memory");
}

// Keep the compiler from moving work on wgmma's accumulators past this point.
template <int COUNT>
__device__ __forceinline__ void pin(float (&acc)[COUNT]) {
#pragma unroll
  for (int i = 0; i < COUNT; i++) asm volatile("" : "+f"(acc[i])::"memory");
}

// A producer's or a consumer's place in a ring of stages.
template <int SIZE>
struct Ring {
  int stage = 0;
  u32 parity = 0;
  __device__ void advance() { if (++stage == SIZE) stage = 0, parity ^= 1; }
};
