// Times a checked call of a C library on tiny tensors, with the making and the freeing of its result.
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "tiny.h"

enum { ROUNDS = 21, CALLS = 100000 };

static double nanoseconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1e9 + now.tv_nsec;
}

static int compare(const void* a, const void* b) {
  const double x = *(const double*)a, y = *(const double*)b;
  return (x > y) - (x < y);
}

int main(int count, char** arguments) {
  const int calls = count > 1 ? atoi(arguments[1]) : CALLS;
  float values[] = {1, 2, 3, 4};
  int64_t shape[] = {4};
  const DLTensor x = ss_tensor(SS_F32, 1, shape, values);
  double times[ROUNDS];
  for (int round = 0; round < ROUNDS; round++) {
    const double start = nanoseconds();
    for (int i = 0; i < calls; i++) {
      DLTensor* sum;
      if (tiny_add(NULL, &x, &x, &sum) != SS_OK || ((float*)sum->data)[3] != 8) return 1;
      ss_free(sum);
    }
    times[round] = (nanoseconds() - start) / calls;
  }
  qsort(times, ROUNDS, sizeof *times, compare);
  printf("A call from C that adds two vectors of 4: %.0f ns, the median of %d rounds\n", times[ROUNDS / 2], ROUNDS);
  return 0;
}
