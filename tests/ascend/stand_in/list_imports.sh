#!/usr/bin/env bash
# list_imports.sh TORCH_NPU_DIR OUTPUT: lists the CANN functions that torch_npu links to, and the ops that it looks up.
set -euo pipefail
export LC_ALL=C

{
  nm --dynamic --undefined-only "$1"/_C.*.so "$1"/lib/lib{torch_npu,tensorpipe,npu_profiler}.so |
    awk '$2 ~ /^(acl|rt[A-Z]|Hccl|Msprof)/ { print $2 }'
  grep --text --only-matching 'aclnn[A-Za-z0-9]*GetWorkspaceSize' "$1/lib/libtorch_npu.so" |
    sed 'p; s/GetWorkspaceSize$//'
} | sort --unique | sed 's/.*/IMPORTED(&)/' >"$2"
