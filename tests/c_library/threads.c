// Four threads make calls that succeed and calls that fail, with an allocator that runs out now and then.
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "model.h"

#define EXPECT(condition) \
  ((condition) ? (void)0 : (fprintf(stderr, "line %d: %s\n", __LINE__, model_last_error_()), exit(1)))

enum { THREADS = 4, ROWS = 300, COLUMNS = 200 };

typedef struct {
  int calls_left;
  size_t bytes;
} Budget;

static void* allocate(void* user, DLDevice device, size_t bytes, void* stream) {
  Budget* budget = (Budget*)user;
  EXPECT(device.device_type == kDLCPU && bytes > 0 && !stream);
  if (budget->calls_left-- <= 0) return NULL;
  budget->bytes += bytes;
  return malloc(bytes);
}

static void release(void* user, DLDevice device, void* memory, size_t bytes, void* stream) {
  EXPECT(device.device_type == kDLCPU && !stream);
  ((Budget*)user)->bytes -= bytes;
  free(memory);
}

static float zeros[ROWS * COLUMNS];

static void* work(void* number) {
  int64_t shape[] = {ROWS, COLUMNS}, one = 1, id, ran_out = 0;
  const DLTensor table = ss_tensor(SS_F32, 2, shape, zeros), bias = ss_tensor(SS_F32, 1, shape + 1, zeros);
  const DLTensor ids = ss_tensor(SS_I64, 1, &one, &id);
  for (int step = 0; step < 40; step++) {
    Budget budget = {step / 4, 0};
    ss_context context;
    memset(&context, 0, sizeof context);
    context.threads = 1 + step % 3;
    context.allocator.allocate = allocate, context.allocator.release = release, context.allocator.user = &budget;
    DLTensor* result = NULL;
    id = step & 1 ? 1000 + (intptr_t)number : 0;
    const ss_status status = model_pick(step & 2 ? &context : NULL, &table, &bias, &ids, &result);
    char range[64];
    snprintf(range, sizeof range, "values in [%d, %d]", (int)id, (int)id);
    if (status == SS_MEMORY_ERROR) {
      EXPECT(budget.calls_left < 0 && !result);
      ran_out++;
    } else if (id) {
      EXPECT(status == SS_DOMAIN_ERROR && strstr(model_last_error_(), range) && !result);
    } else {
      EXPECT(status == SS_OK && result->ndim == 2 && result->shape[1] == COLUMNS);
      const float scaled = ((float*)result->data)[COLUMNS - 1] * ROWS;
      EXPECT(scaled > 0.999f && scaled < 1.001f && (budget.bytes > 0) == (step & 2) / 2);
    }
    ss_free(result);
    EXPECT(budget.bytes == 0);
  }
  id = 0;
  EXPECT(ran_out > 0 && ran_out < 20 && model_pick(NULL, &table, &bias, &ids, NULL) == SS_OK);
  return NULL;
}

int main(void) {
  pthread_t threads[THREADS];
  for (intptr_t i = 0; i < THREADS; i++) pthread_create(&threads[i], NULL, work, (void*)i);
  for (int i = 0; i < THREADS; i++) pthread_join(threads[i], NULL);
  EXPECT(model_Width == 3 && model_synchronize() == SS_OK && !*model_last_error_());
  return 0;
}
