"""Sets of values that between them use every option of the chart."""

PEER = {"podSelector": {"matchLabels": {"app": "visitor"}}}
AUTOSCALED = {"autoscaling": {"enabled": True}}
PLACEMENT = {
    "podAnnotations": {"team": "inference"},
    "podLabels": {"tier": "1"},
    "nodeSelector": {"pool": "gpu"},
    "tolerations": [{"key": "gpu", "operator": "Exists"}],
}
EXTRAS = PLACEMENT | {
    "env": [{"name": "OCTAVO_LOG_FORMAT", "value": "json"}],
    "volumes": [{"name": "models", "persistentVolumeClaim": {"claimName": "models"}}],
    "volumeMounts": [{"name": "models", "mountPath": "/models"}],
}
NODES = {"worker": {"replicas": 2, "nodes": 2, "tensorParallelSize": 4, "pipelineParallelSize": 2}}
SPLIT = {"role": "decode", "pools": {"prefill": {"role": "prefill"}}}
TIERS = {"kv": {"hostGiB": 32, "diskGiB": 200}}

# Only options that chart 0.1.0 has, which must keep their meaning.
RELEASED = {
    "image": {"registry": "registry.example/team/", "tag": "7", "pullSecrets": ["pull"]},
    "internal": {"tokenSecret": "token", "tlsSecret": "private"},
    "networkPolicy": {"clients": [PEER], "monitoring": [PEER], "members": [PEER]},
    "router": EXTRAS | AUTOSCALED | {"apiKeySecret": "keys", "tlsSecret": "public"},
    "scheduler": EXTRAS | {"maxUnavailable": "25%"},
    "worker": EXTRAS | AUTOSCALED | {"hubTokenSecret": "hub", "cacheClaim": "downloads"},
    "redis": PLACEMENT,
}

# These name objects that a cluster must have before it makes a pod.
CLASSES = {"priorityClassName": "high", "runtimeClassName": "nvidia"}
PREPARED = {
    "envFrom": [{"secretRef": {"name": "proxy"}}],
    "initContainers": [{"name": "prepare", "image": "busybox", "command": ["true"]}],
    "schedulerName": "gang",
}
HOSTS = {"enabled": True, "host": "llm.example", "grpcHost": "grpc.llm.example"}
EVERYTHING = {
    "image": {"registry": "registry.example"},
    "monitoring": {"dashboard": {"enabled": True}},
    "extraObjects": [
        {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "plain"}},
        "{apiVersion: v1, kind: ConfigMap, metadata: {name: {{ .Release.Name }}-extra}}",
    ],
    "router": PREPARED
    | {
        "apiKeysFileSecret": "teams",
        "expectedModels": ["acme/small"],
        "ingress": HOSTS | {"className": "nginx", "tlsSecret": "edge"},
    },
    "scheduler": PREPARED | AUTOSCALED,
    "worker": PREPARED
    | {
        "servedModelName": "acme/large",
        "kv": TIERS["kv"] | {"diskClaim": {"size": "1Ti", "storageClassName": "nfs"}},
        "image": {"tag": "8", "digest": "sha256:" + "ab" * 32},
        "cache": {"claim": "shared", "size": "500Gi", "storageClassName": "nfs", "prefetch": True},
    },
    "redis": {"fromRegistry": True},
}

# The rest make objects of kinds that an operator or the Gateway API defines.
KEDA = {"keda": {"enabled": True, "prometheusAddress": "http://prometheus.example"}}
OPERATORS = {
    "monitoring": {
        "labels": {"release": "prometheus"},
        "serviceMonitor": {"enabled": True},
        "alerts": {"enabled": True},
    },
    "router": {"gateway": HOSTS | {"parentRefs": [{"name": "public"}]}},
    "worker": KEDA,
}
