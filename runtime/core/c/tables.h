// How a library's generated C describes its functions to the runtime. `c_library/tables.py` writes these tables.
#pragma once

#include "interface.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef enum {
  SS_KIND_TENSOR,
  SS_KIND_SIZE,
  SS_KIND_INT,
  SS_KIND_FLOAT,
  SS_KIND_BOOL,
  SS_KIND_LIST,
  SS_KIND_TUPLE,
  SS_KIND_STRUCT
} ss_kind;

// A struct's field, a tuple's member or a list's element.
typedef struct {
  const char* name;
  size_t offset;
  const struct ss_type* type;
} ss_member;

// A tensor is held as a pointer to a `DLTensor`, and a list as an `ss_list`.
typedef struct ss_type {
  ss_kind kind;
  const char* text;  // as messages spell it. For a tensor, that is only its shape.
  size_t bytes;
  int dtype;
  int variable;             // the number of the dtype variable that takes the place of `dtype`, or -1
  const int64_t* defaults;  // For an optional field, the bits of its default in each dtype. Otherwise it is NULL.
  int64_t length;           // For a list in a result, which compiled code gives without its length.
  size_t member_count;
  const ss_member* members;
} ss_type;

typedef struct {
  int64_t length;
  void* items;
} ss_list;

typedef struct {
  const char *name, *where;
  const ss_type* type;
  bool is_mutable;
} ss_parameter;

typedef struct {
  const char* name;
  size_t dtype_count;
  const int* dtypes;  // those that it admits
} ss_variable;

enum { SS_PIECE_LAST = -1, SS_PIECE_FOUND = -2 };

// Some of a message's text, and then the value of this number, the range that the check found, or the end.
typedef struct {
  const char* text;
  int then;
} ss_piece;

// A check in a function's body.
typedef struct {
  ss_status status;
  const char* where;
  const ss_piece* message;
  int found;  // The dtype of the two ends of a range that come before its other values, or -1.
  size_t bound_count;
  const double* bounds;
} ss_site;

// A kernel's cubin or PTX for one architecture. `content` is NULL if there is none.
typedef struct {
  const char *content, *content_end;
  unsigned threads, shared_bytes;
  int driver;  // the CUDA version that it needs
  const char* requirement;
} ss_image;

typedef struct {
  size_t parameter_count;
  bool is_tf32, is_optional, is_split;
  const ss_image* images;  // For each architecture of the library, the cubin and then the PTX.
} ss_kernel;

// What serves the GPUs of one compute capability.
typedef struct {
  int capability;
  int image;                 // its place in each kernel's `images`, or -1
  const char* architecture;  // that of the image. Without one, this is the error's message.
  bool has_fast_tensor_cores;
} ss_gpu;

typedef struct {
  const char* architecture;
  size_t size_count, pick_count;
  const int64_t* numbers;  // the sizes, and then the picks
} ss_tuning;

typedef struct {
  const char* cpu;
  void (*run)(void);
} ss_host;

// A function's code for one device and one choice of dtypes.
typedef struct {
  bool is_for_gpu;
  const int* dtypes;
  const int64_t* signature;
  size_t host_count;
  const ss_host* hosts;
  const ss_site* sites;
  const ss_kernel* kernels;
  size_t tuning_count;
  const ss_tuning* tunings;
  void* loaded;  // The runtime sets this at the first call.
} ss_code;

typedef struct {
  const char *name, *where;
  bool is_random;
  size_t parameter_count;
  const ss_parameter* parameters;
  size_t variable_count;
  const ss_variable* variables;
  size_t result_count;
  const ss_type* const* results;
  size_t code_count;
  ss_code* codes;
} ss_function;

typedef struct {
  const char *name, *where;
  const ss_type* type;
  const int64_t* signature;
} ss_struct;

typedef struct {
  const char* name;
  bool value_checks, has_cpu, has_gpu;
  size_t gpu_count;
  const ss_gpu* gpus;  // by capability. Each also serves those up to the next.
} ss_library;

extern const ss_library ss_this_library;

// The generated entry points call these. They take the address of each argument, and that of each result.
ss_status ss_call(const ss_function* function, ss_context* context, const void* const* arguments, void* const* results);
ss_status ss_load(const ss_struct* declared, const ss_context* context, const char* path, const char* prefix,
                  DLDevice device, void* value);
void ss_free_value(const ss_type* type, void* value);
ss_status ss_synchronize(void);
const char* ss_last_error(void);

#ifdef __cplusplus
}
#endif
