// Says which shape each image shows, with the trained spotter and no Python.
//
// Usage: classify WEIGHTS.safetensors IMAGE.pgm...
#include <stdio.h>

#include "classifier.h"

enum { MOST_PIXELS = 1 << 16 };
static const char* const SHAPES[classifier_Classes] = {"square", "disk", "plus", "cross"};

// Reads a binary PGM file with one byte for each pixel. The library will say if it is of the wrong size.
static bool read_image(const char* path, int* height, int* width, uint8_t* pixels) {
  FILE* file = fopen(path, "rb");
  if (!file) return false;
  const bool has_header = fscanf(file, "P5 %4d %4d 255%*c", width, height) == 2 && *width > 0 && *height > 0;
  const size_t count = has_header ? (size_t)(*width * *height) : 0;
  const bool is_whole = has_header && count <= MOST_PIXELS && fread(pixels, 1, count, file) == count;
  fclose(file);
  return is_whole;
}

static bool classify(const char* path, const classifier_Weights* weights) {
  static uint8_t pixels[MOST_PIXELS];
  int height, width;
  if (!read_image(path, &height, &width, pixels)) {
    fprintf(stderr, "cannot read %s as a small binary PGM image\n", path);
    return false;
  }
  int64_t shape[] = {1, 1, height, width};
  const DLTensor image = ss_tensor(SS_U8, 4, shape, pixels);
  DLTensor* result;
  if (classifier_classify(NULL, &image, weights, &result) != SS_OK) {
    fprintf(stderr, "%s\n", classifier_last_error());
    return false;
  }
  const float* chances = result->data;
  int best = 0;
  for (int i = 1; i < classifier_Classes; i++) best = chances[i] > chances[best] ? i : best;
  printf("%s: %s (%.1f%%)\n", path, SHAPES[best], 100 * chances[best]);
  ss_free(result);
  return true;
}

int main(int count, char** arguments) {
  if (count < 3) {
    fprintf(stderr, "usage: classify WEIGHTS.safetensors IMAGE.pgm...\n");
    return 2;
  }
  const DLDevice cpu = {kDLCPU, 0};
  classifier_Weights weights;
  if (classifier_load_Weights(NULL, arguments[1], NULL, cpu, &weights) != SS_OK) {
    fprintf(stderr, "%s\n", classifier_last_error());
    return 1;
  }
  bool is_well = true;
  for (int i = 2; i < count; i++) is_well &= classify(arguments[i], &weights);
  classifier_free_Weights(&weights);
  return !is_well;
}
