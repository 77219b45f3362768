// The product of bf16 rows with a small bf16 matrix, such as a router, in float32.
//
// A thread block keeps 16 of the matrix's rows in registers, which it loads before the previous kernel has ended.
// It then takes 8 tokens at a time. Its warps split K and their sums are added in order, so a token gets the same
// bits in any batch. A lane loads 16 bytes at once, which permutes K, but alike for both operands.
// K (a multiple of 8) and WARPS are defined by the caller.

#include "hopper.cuh"

constexpr int CHUNKS = K / 8, PASSES = (CHUNKS + 4 * WARPS - 1) / (4 * WARPS);

// Load this lane's share of a row, or zeros if the row is past the end.
__device__ __forceinline__ void load_row(uint4 (&values)[PASSES], const uint4* matrix, int row, int rows) {
#pragma unroll
  for (int pass = 0; pass < PASSES; pass++) {
    const int chunk = (pass * WARPS + threadIdx.x / 32) * 4 + threadIdx.x % 4;
    values[pass] = row < rows && chunk < CHUNKS ? __ldcg(matrix + (size_t)row * CHUNKS + chunk) : uint4{};
  }
}

extern "C" __global__ void __launch_bounds__(32 * WARPS, WARPS <= 8 ? 2 : 1) router(
    const uint4* inputs,  // [tokens, K]
    const uint4* weight,  // [experts, K]
    float* out,           // [tokens, experts]
    int tokens, int experts) {
  __shared__ float sums[WARPS][8][16];
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, first_expert = blockIdx.x * 16;
  uint4 upper[PASSES], lower[PASSES], row[PASSES];
  load_row(upper, weight, first_expert + lane / 4, experts);
  load_row(lower, weight, first_expert + lane / 4 + 8, experts);
  u32 operands[PASSES][2][4];
#pragma unroll
  for (int pass = 0; pass < PASSES; pass++)
#pragma unroll
    for (int word = 0; word < 8; word++)  // the shuffle keeps ptxas from arranging them again at every use
      operands[pass][word / 4][word % 4] = __shfl_sync(~0u, (&(word % 2 ? lower : upper)[pass].x)[word / 2], lane);
  pdl_wait();

  for (int first_token = blockIdx.y * 8; first_token < tokens; first_token += gridDim.y * 8) {
    load_row(row, inputs, first_token + lane / 4, tokens);
    float acc[2][4] = {};
#pragma unroll
    for (int pass = 0; pass < PASSES; pass++) {
      mma(acc[0], operands[pass][0], row[pass].x, row[pass].y);
      mma(acc[1], operands[pass][1], row[pass].z, row[pass].w);
    }
#pragma unroll
    for (int i = 0; i < 4; i++) sums[warp][lane % 4 * 2 + i % 2][lane / 4 + i / 2 * 8] = acc[0][i] + acc[1][i];
    __syncthreads();
    const int token = first_token + threadIdx.x / 16, expert = first_expert + threadIdx.x % 16;
    if (threadIdx.x < 8 * 16 && token < tokens && expert < experts) {
      float total = 0;
#pragma unroll
      for (int source = 0; source < WARPS; source++) total += sums[source][threadIdx.x / 16][threadIdx.x % 16];
      out[(size_t)token * experts + expert] = total;
    }
    __syncthreads();
  }
}
