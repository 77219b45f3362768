// The work items of cascade attention, for layers without a window. cascade_plan.py describes the tables.
//
// A thread block fills its SM. Those past `num_programs` end at once, and leave theirs to the rows' own suffixes.
// ITEM_FIELDS and ROW_FIELDS are defined by the caller.

#include "flash.cuh"

struct Job : Tokens {
  const int *members, *row_table;
  int partial;  // its index among each row's partial results

  __device__ int shortest() const { return length; }
  __device__ int first_block() const { return 0; }
  __device__ int length_of(int) const { return length; }
  __device__ int member(int row) const { return __ldg(members + row / GROUP); }
  __device__ size_t query_head(int row) const { return head_of(member(row), row); }
  __device__ size_t output_head(int row) const { return head_of(__ldg(row_table + member(row) * ROW_FIELDS + 2) + partial, row); }
};

extern "C" __global__ void __launch_bounds__(32 * WARPS + 128, 1) prefixes(
    const uint4* queries, const uint4* keys, const uint4* values, u32* partials, float* partial_lse,
    const int* counts, const int* items, const int* members, const int* row_table, const int* pages, int scale_bits) {
  // The plan was copied in before the step's first kernel.
  const int num_items = __ldg(counts), num_programs = min(__ldg(counts + 1), gridDim.x);
  attend<Job>({queries, keys, values, pages, partials, partial_lse}, scale_bits, [&](int round, Job& job) {
    const int index = round * num_programs + blockIdx.x;
    if (blockIdx.x >= num_programs || index >= num_items * KV_HEADS) return false;
    const int* item = items + index / KV_HEADS * ITEM_FIELDS;
    job = {{__ldg(item + 1), __ldg(item + 2), __ldg(item + 3), index % KV_HEADS}, members + __ldg(item), row_table, __ldg(item + 4)};
    return true;
  });
}
