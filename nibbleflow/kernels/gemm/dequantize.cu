// Dequantizes an NVFP4 matrix to bf16, for cuBLAS. A thread writes 8 columns of 8 rows.

#include "nvfp4.cuh"

extern "C" __global__ void __launch_bounds__(256) dequantize(
    const uint4* codes, const uint2* scales, const float* global_scale,
    uint4* out,  // [rows, k_steps * 16] bf16
    int rows, int k_steps, int scale_tiles) {
  const int half = threadIdx.x % 2, step = blockIdx.x * 16 + threadIdx.x % 32 / 2, group = threadIdx.x / 32;
  const int tile = blockIdx.y, clamped_step = min(step, k_steps - 1);
  u32 words[4][4];  // of the four lanes that share these rows
#pragma unroll
  for (int lane = 0; lane < 4; lane++)
    *(uint4*)words[lane] = __ldcs(codes + ((size_t)clamped_step * gridDim.y + tile) * 32 + group * 4 + lane);
  const uint2 scale = __ldcs(scales + ((size_t)clamped_step * scale_tiles + tile) * 8 + group);
  const float final_scale = __ldg(global_scale) * DECODE_CORRECTION;
  pdl_wait();  // the kernel before may still be reading what is about to be overwritten
  if (step >= k_steps) return;
#pragma unroll
  for (int part = 0; part < 4; part++) {
    u32 decoded[2][4];
#pragma unroll
    for (int lane = 0; lane < 4; lane++) {
      u32 operand[4];
      decode(words[lane][part] >> 4 * half, part < 2 ? scale.x : scale.y, part, operand);
#pragma unroll
      for (int i = 0; i < 2; i++)
        decoded[i][lane] = round_to_bf16x2(low_half(operand[i]) * final_scale, high_half(operand[i]) * final_scale);
    }
#pragma unroll
    for (int i = 0; i < 2; i++) {
      const int row = tile * 64 + part * 16 + i * 8 + group;
      if (row < rows) out[((size_t)row * k_steps + step) * 2 + half] = *(uint4*)decoded[i];
    }
  }
}
