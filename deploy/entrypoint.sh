#!/bin/sh
# The image's way into kvrelay.
set -eu

# Services that run as different users share the model cache through their group.
umask 002

# For NVLink a pod must see its peers' GPUs, so the chart lets it see all of the node's. Those that
# the device plugin gave to this pod go first, where kvrelay takes its own from.
if [ -n "${OWN_GPUS_FIRST:-}" ]; then
    own=${NVIDIA_VISIBLE_DEVICES:-}
    case $own in
    GPU-*) ;;
    *)
        echo "kvrelay: nvlink.enabled needs this pod's GPU UUIDs in NVIDIA_VISIBLE_DEVICES, which" \
            "is '$own': set the device plugin's deviceListStrategy to envvar and its" \
            "deviceIDStrategy to uuid" >&2
        exit 1
        ;;
    esac
    all=$(nvidia-smi --query-gpu=uuid --format=csv,noheader) || {
        echo "kvrelay: nvlink.enabled needs nvidia-smi to list the node's GPUs, but it failed: $all" >&2
        exit 1
    }
    export CUDA_VISIBLE_DEVICES="$own"
    for gpu in $all; do
        case ,$own, in
        *,"$gpu",*) ;;
        *) CUDA_VISIBLE_DEVICES=$CUDA_VISIBLE_DEVICES,$gpu ;;
        esac
    done
fi

exec kvrelay "$@"
