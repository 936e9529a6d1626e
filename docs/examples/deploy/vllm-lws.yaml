# vLLM as two groups, each on two nodes of eight GPUs. The image is vLLM's plus trio-replica.
# First: kubectl create secret generic trio-replica --from-literal=secret="$(openssl rand -hex 32)"
#        kubectl create secret generic model-api --from-literal=key="$(openssl rand -hex 32)"
#
# Whichever pod is deleted, the leader's engine drains first, while the workers' engines still run.
# Kubernetes does not replace a StatefulSet's pod on an unreachable node. That group stays down
# until the Node is deleted, or is given the taint node.kubernetes.io/out-of-service.
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata:
  name: vllm
spec:
  # One group serves while the other is lost, evicted or updated. A rollout needs no further GPUs.
  replicas: 2
  rolloutStrategy:
    type: RollingUpdate
    rollingUpdateConfiguration: {maxUnavailable: 1, maxSurge: 0}
  # LeaderReady would deadlock: the leader is ready only once its workers are.
  startupPolicy: LeaderCreated
  leaderWorkerTemplate:
    size: 2
    restartPolicy: RecreateGroupOnPodRestart
    # With no leaderTemplate, the leader uses this one too. Address, rank and size come from the
    # LWS_ variables.
    workerTemplate:
      spec:
        # More than --drain-delay plus --drain-timeout (60) plus --grace (30).
        terminationGracePeriodSeconds: 120
        containers:
          - name: vllm
            image: registry.example.com/vllm-with-trio-replica
            command:
              - trio-replica
              - run
              - --serve
              # A worker may wait hours for GPUs or for its image.
              - --timeout=inf
              # The leader's name outlives a rollout, so the revision keeps old pods out.
              - --name=$(LWS_LEADER_ADDRESS)/$(REVISION)
              # A crashed child restarts in the same pods.
              - --max-restarts=3
              # /health stays 200 with a frozen worker. This route does work, for up to 20 s.
              - --probe=http://127.0.0.1:8000/health_generate
              - --probe-timeout=25
              - --health-addr=:8081
              # Requests arrive until the readiness probe has failed and the Service has caught up.
              - --drain-delay=10
              - --worker-args=--headless
              - --
            args:
              - vllm
              - serve
              - Qwen/Qwen3-235B-A22B
              # By default vLLM aborts its requests on SIGTERM. Keep this below --drain-timeout.
              - --shutdown-timeout=50
              - --tensor-parallel-size=8
              - --pipeline-parallel-size={nnodes}
              - --nnodes={nnodes}
              - --node-rank={node_rank}
              - --master-addr={master_addr}
              - --master-port={master_port}
            env:
              - name: REVISION
                valueFrom:
                  fieldRef:
                    fieldPath: metadata.labels['leaderworkerset.sigs.k8s.io/template-revision-hash']
              - name: TRIO_REPLICA_SECRET
                valueFrom:
                  secretKeyRef: {name: trio-replica, key: secret}
              - name: VLLM_API_KEY
                valueFrom:
                  secretKeyRef: {name: model-api, key: key}
            ports:
              - {name: api, containerPort: 8000}
              - {name: health, containerPort: 8081}
            # /livez is the launcher's, and answers while the model loads. These two give a pod
            # that is short of CPU ten minutes to start, and then two to answer.
            # Kubernetes' defaults would kill it after 30 s.
            startupProbe:
              httpGet: {path: /livez, port: health}
              periodSeconds: 5
              timeoutSeconds: 5
              failureThreshold: 120
            livenessProbe:
              httpGet: {path: /livez, port: health}
              periodSeconds: 20
              timeoutSeconds: 10
              failureThreshold: 6
            readinessProbe:
              httpGet: {path: /readyz, port: health}
              periodSeconds: 2
              timeoutSeconds: 5
              failureThreshold: 2
            resources:
              limits:
                nvidia.com/gpu: "8"
                # Fit this to your nodes. A child that exceeds it gets its whole container killed.
                memory: 512Gi
            volumeMounts:
              - {name: shm, mountPath: /dev/shm}
        volumes:
          - name: shm
            emptyDir: {medium: Memory, sizeLimit: 16Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: vllm-api
spec:
  # Workers are ready too, but only the leader serves.
  selector:
    leaderworkerset.sigs.k8s.io/name: vllm
    leaderworkerset.sigs.k8s.io/worker-index: "0"
  ports:
    - {name: api, port: 8000, targetPort: api}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: vllm
spec:
  # A drain of nodes evicts from one group, and waits until that group serves again.
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {leaderworkerset.sigs.k8s.io/name: vllm}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: vllm
spec:
  # A network plugin may ignore this, so keep the secret and the API's key as well. Those do not
  # cover the health port, PyTorch's ports, or vLLM's routes outside /v1.
  podSelector:
    matchLabels: {leaderworkerset.sigs.k8s.io/name: vllm}
  ingress:
    # The engine's own ports have no password, so they are for these pods alone.
    - from:
        - podSelector:
            matchLabels: {leaderworkerset.sigs.k8s.io/name: vllm}
    # Any pod of this namespace. Add a namespaceSelector for your gateway and your Prometheus.
    - from:
        - podSelector: {}
      ports:
        - port: api
        - port: health
