// Causal attention for prefill chunks. A tile's tokens follow one another, and the last attends to `length`.

#include "flash.cuh"

struct Job : Tokens {
  int first_token;

  __device__ int shortest() const { return length - tokens + 1; }
  __device__ int first_block() const { return WINDOW ? max(shortest() - WINDOW, 0) / BLOCK_N : 0; }
  __device__ int length_of(int row) const { return min(shortest() + row / GROUP, length); }
  __device__ size_t query_head(int row) const { return head_of(first_token + row / GROUP, row); }
  __device__ size_t output_head(int row) const { return query_head(row); }
};

extern "C" __global__ void __launch_bounds__(32 * WARPS + 128, 1) prefill(
    const uint4* queries, const uint4* keys, const uint4* values, u32* out, const int4* tiles, const int* pages,
    int num_tiles, int scale_bits) {
  // Tiles are listed from the longest down, and dealt out back and forth.
  attend<Job>({queries, keys, values, pages, out, nullptr}, scale_bits, [&](int round, Job& job) {
    const int index = round * gridDim.x + (round % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
    if (index >= num_tiles * KV_HEADS) return false;
    const int4 tile = __ldcg(tiles + index / KV_HEADS);
    job = {{tile.y, tile.z, tile.w, index % KV_HEADS}, tile.x};
    return true;
  });
}
