/* What the machine can do at best, on every core and at the widest vectors that it has. */
#ifdef __AVX512F__
#define LANES 16
#elif defined(__AVX__)
#define LANES 8
#else
#define LANES 4
#endif
#define CHAINS 12

typedef float Vector __attribute__((vector_size(4 * LANES)));
volatile float factor = 0.5f;
volatile Vector vector_sink;

/* Independent chains. Returns how many multiply-adds it did. */
long multiply_add(long steps, int threads) {
#pragma omp parallel num_threads(threads)
  {
    Vector chains[CHAINS], by = (Vector){0} + factor;
    for (int i = 0; i < CHAINS; i++) chains[i] = by + (float)i;
    for (long step = 0; step < steps; step++) {
#pragma GCC unroll 12
      for (int i = 0; i < CHAINS; i++) chains[i] = chains[i] * by + by;
    }
    for (int i = 0; i < CHAINS; i++) vector_sink = chains[i];
  }
  return steps * threads * CHAINS * LANES;
}

/* Each core reads its share of `count` floats in order, which is how memory is fastest. */
void read_through(const float* values, long count, int threads) {
#pragma omp parallel num_threads(threads)
  {
    Vector total = {0};
#pragma omp for schedule(static)
    for (long i = 0; i < count / LANES; i++) total += ((const Vector*)values)[i];
    vector_sink = total;
  }
}
