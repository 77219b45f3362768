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
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(remote) : "r"(shared_address(address)), "r"(rank));
  asm volatile("ld.shared::cluster.f32 %0, [%1];" : "=f"(value) : "r"(remote) : "memory");
  return value;
#else
  return *address;
#endif
}

extern "C" __global__ void __launch_bounds__(WARPS * 32)
#if CLUSTER > 1
__cluster_dims__(CLUSTER, 1, 1)
#endif
skinny_gemm(
    const u32* inputs,          // [rows, K] bf16
    const uint4* codes,         // [steps, tiles, 32 lanes]
    const uint2* scales,        // [steps, scale_tiles, 8 lane groups]
    const float* global_scale,
    unsigned short* out,        // [rows, out_features] bf16
    int rows, int out_features, int k_steps, int scale_tiles) {
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, group = lane / 4;
  const int rank = blockIdx.x % CLUSTER, tile = blockIdx.x / CLUSTER, tiles = gridDim.x / CLUSTER;
  const int first_row = blockIdx.y * OCTETS * 8, block_rows = min(OCTETS * 8, rows - first_row);
  codes += tile * 32 + lane;
  scales += tile * 8 + group;
  const float final_scale = __ldg(global_scale) * DECODE_CORRECTION;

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

  // The weights depend on no earlier kernel, so they are on their way before it ends.
#pragma unroll
  for (int slot = 0; slot < UNROLL; slot++) load_weights(slot, begin + slot);
  pdl_wait();
#pragma unroll
  for (int octet = 0; octet < OCTETS; octet++) {
    const int row = octet * 8 + group;
    input_row[octet] = row < block_rows ? inputs + (size_t)(first_row + row) * k_steps * 8 + lane % 4 : nullptr;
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
        for (int octet = 0; octet < OCTETS; octet++) mma(acc[octet][part], a, input[slot][octet][0], input[slot][octet][1]);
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
  synchronize_cluster<CLUSTER>();

  for (int cell = rank * WARPS * 32 + threadIdx.x; cell < block_rows * 64; cell += CLUSTER * WARPS * 32) {
    const int row = cell / 64, column = tile * 64 + cell % 64;
    if (column >= out_features) continue;
    float total = 0;
#pragma unroll
    for (int source = 0; source < CLUSTER * WARPS; source++)
      total += read_from_block(&partial[source % WARPS][row][cell % 64], source / WARPS);
    unsigned short rounded;
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(rounded) : "f"(total * final_scale));
    out[(size_t)(first_row + row) * out_features + column] = rounded;
  }
#if CLUSTER > 1
  synchronize_cluster<CLUSTER>();  // a block's shared memory must outlive the others' reads
#endif
}
