# docs/kubernetes.md explains these. Secrets are always named here, never written here.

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
  registry: "" # as given to `make push`. Required, unless pullPolicy is Never
  core: octavo
  worker: octavo-worker
  tag: "" # by default, the chart's appVersion. Pods are replaced only when it changes
  pullPolicy: IfNotPresent
  pullSecrets: [] # names

internal:
  # A Secret with the key `token`. By default, the scheduler's release makes one and keeps it.
  tokenSecret: ""
  # A Secret with `tls.crt`, `tls.key` and `ca.crt`, for TLS to the schedulers.
  tlsSecret: ""
  # A Secret with `tls.crt` and `tls.key` from the same authority, for TLS between workers. With
  # tlsSecret and without this, they serve each other no KV.
  rankTlsSecret: ""
  tlsName: octavo-scheduler # the name in both certificates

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
  monitoring: [] # may reach every service's HTTP port; by default, with a ServiceMonitor, Prometheus
  members: [] # services of this fleet in other namespaces

monitoring:
  labels: {} # on ServiceMonitors and PrometheusRules, for your Prometheus to select them
  serviceMonitor: # in every release of a fleet
    enabled: false
    interval: 15s
    routerTls: {} # a tlsConfig for routers with a tlsSecret; by default, it is not verified
  alerts: # a PrometheusRule; enable it in the routers' release
    enabled: false
    disabled: [] # names
  dashboard: # a ConfigMap for Grafana's sidecar; enable it in one release
    enabled: false
    labels: {} # by default, grafana_dashboard: "1"
  # PromQL matchers by which alerts and autoscalers find the fleet's series. By default those that
  # the ServiceMonitors give: namespace="NAMESPACE",fleet="FLEET".
  matchers: ""

extraObjects: [] # manifests to install too. One that is given as a string is a template

# Each service below also takes these, as a pod spells them:
#   podAnnotations, podLabels, nodeSelector, tolerations, affinity, topologySpreadConstraints,
#   priorityClassName, runtimeClassName, schedulerName, serviceAccountName;
#   podSecurityContext and securityContext, which are laid over those above.
# All but Redis take these too:
#   env, envFrom, volumes, volumeMounts, initContainers;
#   image: {tag: ..., digest: sha256:...};
#   spread: false, to stop its pods preferring different nodes and zones.

router:
  enabled: true
  replicas: 2
  args: [] # flags of `octavo router`, such as --routing-policy=least-loaded
  apiKeySecret: "" # a Secret whose key `keys` holds API keys, with spaces between them
  apiKeysFileSecret: "" # a Secret whose key `keys.yaml` is an --api-keys-file; edits need no restart
  testKeySecret: "" # like apiKeySecret, with a key for `helm test`; by default, that Secret
  expectedModels: [] # other releases' models that scale to zero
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
  ingress:
    enabled: false
    className: ""
    host: ""
    grpcHost: "" # another name, for gRPC; needs tlsSecret
    tlsSecret: "" # a certificate for both
    annotations: {} # laid over those that make ingress-nginx stream
    grpcAnnotations: {}
  gateway: # an HTTPRoute, and with grpcHost a GRPCRoute
    enabled: false
    parentRefs: []
    host: ""
    grpcHost: ""
  extraPaths: [] # prefixes to publish besides the API's, such as /docs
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
  autoscaling:
    enabled: false # on 80% of the CPU request, unless given `metrics`
    minReplicas: 2
    maxReplicas: 8

worker:
  enabled: true
  model: HuggingFaceTB/SmolLM2-135M-Instruct # on the hub, or a folder or GGUF file in `volumes`
  servedModelName: "" # the name that clients use; by default, `model`
  replicas: 1
  args: [] # flags of `octavo worker`, such as --max-model-len=8192
  device: cuda # or cpu
  gpuResource: nvidia.com/gpu # its taint is tolerated, unless `tolerations` is given
  # A replica has as many ranks as the product of the three sizes, spread evenly over `nodes` pods.
  # Each pod asks for one GPU a rank.
  tensorParallelSize: 1
  pipelineParallelSize: 1
  dataParallelAttentionSize: 1
  nodes: 1
  hubTokenSecret: "" # a Secret whose key `token` is a Hugging Face token
  cacheClaim: "" # a claim of yours that keeps downloads
  cache:
    # Or one that the chart makes: `shared` by all pods, or `perPod`. With `none`, every new pod
    # downloads the model to its node's disk.
    claim: none
    size: 20Gi # of the claim, or else the request for ephemeral storage. It must hold the model
    storageClassName: ""
    accessMode: "" # by default, ReadWriteMany if shared and ReadWriteOnce if not
    prefetch: false # a Job that downloads the model into a shared claim, and holds no GPU
  role: both # or prefill, or decode
  # Further workers of this model, by name. Each pool's values are laid over these, and it may set
  # any but those of the model and its cache: {prefill: {role: prefill, replicas: 2}}
  pools: {}
  kv:
    serve: true # other workers may pull KV from these
    hostGiB: 0 # of memory for evicted KV, for a whole replica. It is added to the memory request
    diskGiB: 0 # likewise, of disk
    # By default the disk is an emptyDir, which outlives a container's restart but not its pod.
    diskVolume: {} # another volume's source, such as {persistentVolumeClaim: {claimName: kv}}
    diskClaim: # or a claim that the chart makes, which all of a pool's pods share
      size: "" # at least diskGiB for each replica, with those of an upgrade's surge
      storageClassName: ""
      accessMode: ReadWriteMany # ReadWriteOnce only if all pods, old and new, are on one node
  sharedMemory: 2Gi
  startupSeconds: 1800 # to download and load the model
  drainSeconds: 30
  maxUnavailable: 1
  # An old pod serves until a new one is ready. With no GPUs to spare for that, swap the two.
  # With several nodes it counts replicas, and each `helm upgrade` takes one step.
  strategy: {maxSurge: 1, maxUnavailable: 0}
  requestsPerRank: {cpu: "2", memory: 8Gi}
  resources: {} # of a pod; a request here replaces the chart's, and null removes it
  autoscaling:
    enabled: false
    minReplicas: 1
    maxReplicas: 8
    perModel: false # count only this release's model, through a PrometheusRule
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
  keda: # in place of `autoscaling`: counts only this release's model, and can scale to zero
    enabled: false
    prometheusAddress: "" # a URL
    minReplicas: 0
    maxReplicas: 8
    requestsPerReplica: 64 # running or waiting
    waitingPerReplica: 4
    cooldownSeconds: 900 # before a replica is given up. Keep it above the time to load one
    authenticationRef: {} # as a trigger spells them
    triggerMetadata: {}

redis:
  enabled: true
  # A Secret whose key `url` is a redis:// or rediss:// URL, with `enabled: false`.
  # With neither, requests are routed by hashing.
  urlSecret: ""
  image: redis:8
  fromRegistry: false # pull it from image.registry too
  maxMemory: 512mb
  resources:
    requests: {cpu: 250m, memory: 256Mi}
    limits: {memory: 1Gi}
