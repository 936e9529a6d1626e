# vLLM on two nodes of eight GPUs and a spare, with no controller to install. The image is vLLM's
# plus trio-replica.
# First: kubectl create secret generic trio-replica --from-literal=secret="$(openssl rand -hex 32)"
#        kubectl create secret generic model-api --from-literal=key="$(openssl rand -hex 32)"
#
# This is one group, so it does not serve while it re-forms. For a second group, or an update with
# no outage, apply a copy that has another word in place of "blue". The two share the last Service.
# To update, wait until the copy's leader is ready, and then delete the resources that have "blue"
# in their names. Changing them in place is an outage.
apiVersion: v1
kind: Service
metadata:
  name: vllm-blue
spec:
  # This name must mean the leader alone, and must resolve before the leader is ready.
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app: vllm, group: blue, role: leader}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: vllm-blue-leader
spec:
  replicas: 1
  # A rolling update would wait for the new leader to be ready, while the old one has the workers.
  strategy: {type: Recreate}
  selector:
    matchLabels: {app: vllm, group: blue, role: leader}
  template:
    metadata:
      labels: {app: vllm, group: blue, role: leader}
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
            - --addr=vllm-blue
            - --nnodes=2
            - --rank=0
            # A worker may wait hours for GPUs or for its image.
            - --timeout=inf
            # A crashed child restarts in the same pods.
            - --max-restarts=3
            # A deleted or evicted pod leaves alone, and the spare takes its seat.
            - --replace-preempted
            # /health stays 200 with a frozen worker. This route does work, for up to 20 s.
            - --probe=http://127.0.0.1:8000/health_generate
            - --probe-timeout=25
            - --health-addr=:8081
            # Requests arrive until the readiness probe has failed and the Service has caught up.
            - --drain-delay=10
            - --worker-args=--headless
            - --
          # A worker is refused unless its args are the same as these.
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
      # By default a pod stays on a lost node for 300 s, and no spare can replace the leader.
      tolerations:
        - {key: node.kubernetes.io/unreachable, effect: NoExecute, operator: Exists, tolerationSeconds: 30}
        - {key: node.kubernetes.io/not-ready, effect: NoExecute, operator: Exists, tolerationSeconds: 30}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: vllm-blue-workers
spec:
  # One worker and one spare.
  replicas: 2
  strategy: {type: Recreate}
  selector:
    matchLabels: {app: vllm, group: blue, role: worker}
  template:
    metadata:
      labels: {app: vllm, group: blue, role: worker}
    # As the leader's, but for the rank. It has no readiness probe, since a spare is never ready.
    spec:
      terminationGracePeriodSeconds: 120
      containers:
        - name: vllm
          image: registry.example.com/vllm-with-trio-replica
          command:
            - trio-replica
            - run
            - --serve
            - --addr=vllm-blue
            - --nnodes=2
            - --rank=auto
            - --timeout=inf
            - --max-restarts=3
            - --replace-preempted
            - --probe=http://127.0.0.1:8000/health_generate
            - --probe-timeout=25
            - --health-addr=:8081
            - --drain-delay=10
            - --worker-args=--headless
            - --
          args:
            - vllm
            - serve
            - Qwen/Qwen3-235B-A22B
            - --shutdown-timeout=50
            - --tensor-parallel-size=8
            - --pipeline-parallel-size={nnodes}
            - --nnodes={nnodes}
            - --node-rank={node_rank}
            - --master-addr={master_addr}
            - --master-port={master_port}
          env:
            - name: TRIO_REPLICA_SECRET
              valueFrom:
                secretKeyRef: {name: trio-replica, key: secret}
            - name: VLLM_API_KEY
              valueFrom:
                secretKeyRef: {name: model-api, key: key}
          ports:
            - {name: health, containerPort: 8081}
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
          resources:
            limits:
              nvidia.com/gpu: "8"
              memory: 512Gi
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: 16Gi}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: vllm-blue
spec:
  # A network plugin may ignore this, so keep the secret and the API's key as well. Those do not
  # cover the health port, PyTorch's ports, or vLLM's routes outside /v1.
  podSelector:
    matchLabels: {app: vllm, group: blue}
  ingress:
    # The engine's own ports have no password, so they are for these pods alone.
    - from:
        - podSelector:
            matchLabels: {app: vllm, group: blue}
    # Any pod of this namespace. Add a namespaceSelector for your gateway and your Prometheus.
    - from:
        - podSelector: {}
      ports:
        - port: api
        - port: health
---
apiVersion: v1
kind: Service
metadata:
  name: vllm-api
spec:
  selector: {app: vllm, role: leader}
  ports:
    - {name: api, port: 8000, targetPort: api}
