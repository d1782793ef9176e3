#!/usr/bin/env bash
# Assembles enough of ROCm to compile Composable Kernel on Debian 12, where AMD's is not installed.
#
#     scripts/stand_in_rocm.sh FOLDER CK_SOURCE DEVICE_LIBS
#     ROCM_PATH=FOLDER PYTHONPATH=FOLDER/python python -m scripts.check_ck
#
# It needs Debian's clang-19, lld-19, clang-tools-19 and libamdhip64-dev. CK_SOURCE is a checkout of
# Composable Kernel, and DEVICE_LIBS the prefix of conda-forge's rocm-device-libs 6.4.
set -euo pipefail
mkdir -p "$1"/{llvm/bin,include,lib,python}
rocm=$(realpath "$1") ck=$(realpath "$2") libraries=$(realpath "$3")

cp -r "$ck/python/ck4inductor" "$rocm/python"
ln -sfn "$ck/include" "$ck/library" "$rocm/python/ck4inductor"

# Told to inline everything first, as AMD's compiler is, this one takes very long over CK-Tile.
cat >"$rocm/llvm/bin/clang" <<EOF
#!/bin/sh
exec clang-19 "\$@" --hip-version=5.2.21153 --hip-device-lib-path="$libraries/lib/amdgcn/bitcode" \\
  -include __clang_hip_runtime_wrapper.h -include "$rocm/include/newer_hip.h" \\
  -mllvm -amdgpu-early-inline-all=false -mllvm -amdgpu-function-calls=true
EOF
chmod +x "$rocm/llvm/bin/clang"

cat >"$rocm/include/newer_hip.h" <<'EOF'
/* What Composable Kernel expects of HIP 6, and Debian's HIP 5.2 lacks. */
#include <hip/hip_runtime.h>
#include <type_traits>
namespace __hip_internal { using std::conditional, std::is_same; }
#define __hip_assert(condition) ((condition) ? void() : __builtin_trap())
#pragma clang diagnostic ignored "-Winvalid-constexpr"
EOF
