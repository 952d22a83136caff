"""The contract between compiled code and the runtime. `core/abi.h` is its twin in C++.

A host program is `void host(Call *call, const Services *table, const int64_t *sizes, const int64_t *leaves)`.
`sizes` holds whether value checks are on, the number of workers, and then the generic sizes.
`leaves` holds each argument's address or value. A service that fails does not return.
"""

VERSION = 1
SERVICES = ("allocate", "release", "result", "give", "launch", "read", "fail", "call_extern", "receive")
DTYPES = ("f64", "f32", "f16", "bf16", "i64", "i32", "i16", "i8", "u8", "bool")
HOST_SYMBOL = "ss_host"
# A CUDA status record: the failed check's number plus one, then the values for its message.
STATUS_SLOTS = 32
