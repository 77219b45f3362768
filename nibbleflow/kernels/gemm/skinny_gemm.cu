// A GEMM of NVFP4 weights, in Humming's layout, with a few bf16 rows.
//
// A cluster of thread blocks owns 64 output columns. Its warps split K, and their partial sums are added
// in a fixed order, so results repeat bit for bit. The weights are the MMA's 16-row operand and the tokens
// its 8-column one. WARPS, UNROLL, CLUSTER and OCTETS (groups of 8 tokens) are defined by the caller.

#include "nvfp4.cuh"

// Read from the shared memory of the cluster's thread block `rank`.
__device__ __forceinline__ float read_from_block(const float* address, u32 rank) {
#if CLUSTER > 1
  u32 remote;
  float value;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(remote) : "r"((u32)__cvta_generic_to_shared(address)), "r"(rank));
  asm volatile("ld.shared::cluster.f32 %0, [%1];" : "=f"(value) : "r"(remote) : "memory");
  return value;
#else
  return *address;
#endif
}

__device__ __forceinline__ void synchronize_cluster() {
#if CLUSTER > 1
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
#else
  __syncthreads();
#endif
}

extern "C" __global__ void __launch_bounds__(WARPS * 32)
#if CLUSTER > 1
__cluster_dims__(CLUSTER, 1, 1)
#endif
skinny_gemm(
    const u32* inputs,          // [rows, K] bf16
    const uint4* codes,         // [experts, code_steps, tiles, 32 lanes]
    const uint2* scales,        // [experts, scale_steps, scale_tiles, 8 lane groups]
    const float* global_scale,  // [experts]
    unsigned short* out,        // [num_pairs, out_features] bf16
    const int* block_experts,   // each block's expert, or null for a dense GEMM. A block is block_size rows
    int num_pairs, int block_size, int pairs_per_input,
    int out_features, int k_steps, int code_steps, int scale_steps, int scale_tiles) {
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, group = lane / 4;
  const int rank = blockIdx.x % CLUSTER, tile = blockIdx.x / CLUSTER, tiles = gridDim.x / CLUSTER;
  const int block = blockIdx.y;

  auto pair_at = [&](int row) { return row < block_size ? block * block_size + row : num_pairs; };

  int expert = 0;
  if (block_experts) {
    pdl_wait();
    expert = __ldcg(block_experts + block);
  }
  codes += ((size_t)expert * code_steps * tiles + tile) * 32 + lane;
  scales += ((size_t)expert * scale_steps * scale_tiles + tile) * 8 + group;
  const float final_scale = __ldg(global_scale + expert) * DECODE_CORRECTION;

  const int steps_per_warp = (k_steps + WARPS * CLUSTER - 1) / (WARPS * CLUSTER);
  const int begin = (rank * WARPS + warp) * steps_per_warp, end = min(begin + steps_per_warp, k_steps);

  uint4 code[UNROLL];
  uint2 scale[UNROLL];
  u32 input[UNROLL][OCTETS][2];
  const u32* input_row[OCTETS];

  auto load_weights = [&](int slot, int step) {
    if (step >= end) return;
    code[slot] = __ldcs(codes + (size_t)step * tiles * 32);
    scale[slot] = __ldcs(scales + (size_t)step * scale_tiles * 8);
  };
  auto load_inputs = [&](int slot, int step) {
#pragma unroll
    for (int octet = 0; octet < OCTETS; octet++) {
      const bool in_bounds = step < end && input_row[octet];
      input[slot][octet][0] = in_bounds ? __ldca(input_row[octet] + step * 8) : 0;
      input[slot][octet][1] = in_bounds ? __ldca(input_row[octet] + step * 8 + 4) : 0;
    }
  };

  // A dense GEMM's weights depend on no earlier kernel, so they are on their way before it ends.
#pragma unroll
  for (int slot = 0; slot < UNROLL; slot++) load_weights(slot, begin + slot);
  if (!block_experts) pdl_wait();
#pragma unroll
  for (int octet = 0; octet < OCTETS; octet++) {
    const int pair = pair_at(octet * 8 + group);
    input_row[octet] = pair < num_pairs ? inputs + (size_t)(pair / pairs_per_input) * k_steps * 8 + lane % 4 : nullptr;
  }
#pragma unroll
  for (int slot = 0; slot < UNROLL; slot++) load_inputs(slot, begin + slot);

  float acc[OCTETS][4][4] = {};
  for (int first = begin; first < end; first += UNROLL) {
#pragma unroll
    for (int slot = 0; slot < UNROLL; slot++) {
      if (first + slot >= end) break;
      const u32 words[4] = {code[slot].x, code[slot].y, code[slot].z, code[slot].w};
#pragma unroll
      for (int part = 0; part < 4; part++) {  // 16 of the 64 columns
        u32 a[4];
        decode(words[part], part < 2 ? scale[slot].x : scale[slot].y, part, a);
#pragma unroll
        for (int octet = 0; octet < OCTETS; octet++) {
          float* c = acc[octet][part];
          asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
              : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
              : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(input[slot][octet][0]), "r"(input[slot][octet][1]));
        }
      }
      load_weights(slot, first + slot + UNROLL);
      load_inputs(slot, first + slot + UNROLL);
    }
  }

  __shared__ float partial[WARPS][OCTETS * 8][68];  // rows are padded against bank conflicts
#pragma unroll
  for (int octet = 0; octet < OCTETS; octet++)
#pragma unroll
    for (int part = 0; part < 4; part++)
#pragma unroll
      for (int i = 0; i < 4; i++)
        partial[warp][octet * 8 + lane % 4 * 2 + i % 2][part * 16 + i / 2 * 8 + group] = acc[octet][part][i];
  synchronize_cluster();

  for (int cell = rank * WARPS * 32 + threadIdx.x; cell < block_size * 64; cell += CLUSTER * WARPS * 32) {
    const int row = cell / 64, column = tile * 64 + cell % 64, pair = pair_at(row);
    if (pair >= num_pairs || column >= out_features) continue;
    float total = 0;
#pragma unroll
    for (int source = 0; source < CLUSTER * WARPS; source++)
      total += read_from_block(&partial[source % WARPS][row][cell % 64], source / WARPS);
    unsigned short rounded;
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(rounded) : "f"(total * final_scale));
    out[(size_t)pair * out_features + column] = rounded;
  }
#if CLUSTER > 1
  synchronize_cluster();  // a block's shared memory must outlive the others' reads
#endif
}
