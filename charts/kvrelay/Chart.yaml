apiVersion: v2
name: kvrelay
description: A disaggregated LLM server, with separate prefill and decode pools
type: application
version: 0.1.0
appVersion: 0.1.0
