# docs/deployment.md explains these. Secrets are always named here, never written here.

# Start of every object's name; by default, the release's name.
fullnameOverride: ""
# Releases in one namespace that give the same name form one fleet: they share schedulers and the
# token, and the network policies let them meet. By default a release is a fleet of its own.
fleet: ""
# HOST:PORT of schedulers outside the namespace, in place of the fleet's own.
schedulerAddress: ""
# Routers, schedulers and workers of different protocol versions refuse each other, so an upgrade
# in place from one to another fails requests until a new worker has loaded. True accepts that.
allowProtocolChange: false

image:
  registry: "" # where you pushed the images of deploy/Dockerfile
  core: octavo
  worker: octavo-worker
  tag: "" # by default, the chart's appVersion
  pullPolicy: IfNotPresent
  pullSecrets: [] # names

internal:
  # A Secret with the key `token`. By default, the scheduler's release makes one and keeps it.
  tokenSecret: ""
  # A Secret with `tls.crt`, `tls.key` and `ca.crt`, for TLS to the schedulers.
  tlsSecret: ""
  tlsName: octavo-scheduler # the name in that certificate

listenAddress: 0.0.0.0 # "::" in an IPv6 cluster
clusterDomain: cluster.local
serviceAccountName: ""

podSecurityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}

networkPolicy:
  enabled: true
  # Each of these is a list of NetworkPolicy peers.
  clients: [] # may call the routers; empty admits anyone
  monitoring: [] # may reach every service's HTTP port
  members: [] # services of this fleet in other namespaces

# Each service below also takes podAnnotations, podLabels, nodeSelector, tolerations, affinity,
# topologySpreadConstraints, priorityClassName and runtimeClassName, as a pod spells them. All but
# Redis take env, volumes and volumeMounts too.

router:
  enabled: true
  replicas: 2
  args: [] # flags of `octavo router`, such as --routing-policy=least-loaded
  apiKeySecret: "" # a Secret whose key `keys` holds API keys, with spaces between them
  tlsSecret: "" # a Secret with `tls.crt` and `tls.key`, for both public ports
  startupSeconds: 120
  drainSeconds: 120 # a stream cannot move to another router, so give it time
  maxUnavailable: 1 # the disruption budget; null gives none
  strategy: {maxSurge: 1, maxUnavailable: 0}
  service:
    type: ClusterIP
    httpPort: 8000
    grpcPort: 50051
    annotations: {}
  resources:
    requests: {cpu: "1", memory: 1Gi}
    limits: {memory: 4Gi}
  autoscaling:
    enabled: false
    minReplicas: 2
    maxReplicas: 8
    metrics:
      - type: Resource
        resource: {name: cpu, target: {type: Utilization, averageUtilization: 60}}

scheduler:
  enabled: true
  replicas: 2
  args: [] # flags of `octavo scheduler`
  startupSeconds: 120
  drainSeconds: 5 # its replicas take no new requests meanwhile, and streams move without loss
  maxUnavailable: 1
  strategy: {maxSurge: 1, maxUnavailable: 0}
  resources:
    requests: {cpu: "1", memory: 1Gi}
    limits: {memory: 4Gi}

worker:
  enabled: true
  model: HuggingFaceTB/SmolLM2-135M-Instruct # on the hub, or a folder in one of `volumes`
  replicas: 1
  args: [] # flags of `octavo worker`, such as --max-model-len=8192
  device: cuda # or cpu
  gpuResource: nvidia.com/gpu
  # A replica has tensorParallelSize x pipelineParallelSize ranks, spread evenly over `nodes` pods.
  # Each pod asks for one GPU a rank.
  tensorParallelSize: 1
  pipelineParallelSize: 1
  nodes: 1
  hubTokenSecret: "" # a Secret whose key `token` is a Hugging Face token
  cacheClaim: "" # a claim that keeps downloads; without one, every new pod downloads the model
  sharedMemory: 2Gi
  startupSeconds: 1800 # to download and load the model
  drainSeconds: 30
  maxUnavailable: 1
  strategy: {maxSurge: 1, maxUnavailable: 0} # with no spare GPUs, swap the two
  resources:
    requests: {cpu: "2", memory: 8Gi}
  autoscaling:
    enabled: false
    minReplicas: 1
    maxReplicas: 8
    # These need an adapter that serves them to Kubernetes. The queue alone would be no guide: it
    # is empty until the replicas are full.
    metrics:
      - type: External
        external:
          metric: {name: "octavo:num_requests_running"}
          target: {type: AverageValue, averageValue: "64"}
      - type: External
        external:
          metric: {name: "octavo:num_requests_waiting"}
          target: {type: AverageValue, averageValue: "4"}
    behavior:
      scaleDown: {stabilizationWindowSeconds: 900} # a replica takes minutes to get back

redis:
  enabled: true
  # A Secret whose key `url` is a redis:// or rediss:// URL, with `enabled: false`.
  # With neither, requests are routed by hashing.
  urlSecret: ""
  image: redis:8
  maxMemory: 512mb
  resources:
    requests: {cpu: 250m, memory: 256Mi}
    limits: {memory: 1Gi}
