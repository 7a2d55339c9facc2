apiVersion: v2
name: octavo
description: An inference server for open-weight language models
type: application
version: 0.2.0
appVersion: 0.2.0
annotations:
  octavo/protocol: "2" # the internal protocol that appVersion speaks
kubeVersion: ">=1.30.0-0" # for a preStop hook that sleeps, and a StatefulSet pod's index label
