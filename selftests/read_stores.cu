// One block a row. found[row] = {how many logits look like a store, the highest token among them}.
extern "C" __global__ void read_stores(const float* logits, long long stride, int vocabulary, float floor, int* found) {
    const float* row = logits + blockIdx.x * stride;
    for (int token = threadIdx.x; token < vocabulary; token += blockDim.x) {
        if (row[token] >= floor) {
            atomicAdd(found + 2 * blockIdx.x, 1);
            atomicMax(found + 2 * blockIdx.x + 1, token);
        }
    }
}
