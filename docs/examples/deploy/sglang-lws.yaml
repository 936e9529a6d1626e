# SGLang on two nodes of eight GPUs. The image is SGLang's plus trio-replica.
# First: kubectl create secret generic trio-replica --from-literal=secret="$(openssl rand -hex 32)"
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata:
  name: sglang
spec:
  replicas: 1
  # LeaderReady would deadlock: the leader is ready only once its workers are.
  startupPolicy: LeaderCreated
  leaderWorkerTemplate:
    size: 2
    restartPolicy: RecreateGroupOnPodRestart
    # With no leaderTemplate, the leader uses this one too.
    workerTemplate:
      spec:
        # More than --drain-delay plus --drain-timeout (60) plus --grace (10).
        terminationGracePeriodSeconds: 90
        containers:
          - name: sglang
            image: registry.example.com/sglang-with-trio-replica
            command:
              - trio-replica
              - run
              - --serve
              # A worker may wait hours for GPUs or for its image.
              - --timeout=inf
              # The leader's name outlives a rollout, so the revision keeps old pods out.
              - --name=$(LWS_LEADER_ADDRESS)/$(REVISION)
              - --max-restarts=3
              # This generates a token, which may take a busy engine 20 s.
              - --probe=http://127.0.0.1:30000/health
              - --probe-timeout=25
              - --health-addr=:8081
              # SIGTERM comes before the pod has left the Service, so requests still arrive.
              - --drain-delay=5
              - --
            args:
              - python3
              - -m
              - sglang.launch_server
              - --model-path=Qwen/Qwen3-235B-A22B
              - --tp-size=16
              - --host=0.0.0.0
              - --nnodes={nnodes}
              - --node-rank={node_rank}
              - --dist-init-addr={master_endpoint}
            env:
              - name: REVISION
                valueFrom:
                  fieldRef:
                    fieldPath: metadata.labels['leaderworkerset.sigs.k8s.io/template-revision-hash']
              - name: TRIO_REPLICA_SECRET
                valueFrom:
                  secretKeyRef: {name: trio-replica, key: secret}
            ports:
              - {name: api, containerPort: 30000}
              - {name: health, containerPort: 8081}
            livenessProbe:
              httpGet: {path: /livez, port: health}
            readinessProbe:
              httpGet: {path: /readyz, port: health}
              periodSeconds: 2
              failureThreshold: 1
            resources:
              limits:
                nvidia.com/gpu: "8"
            volumeMounts:
              - {name: shm, mountPath: /dev/shm}
        volumes:
          - name: shm
            emptyDir: {medium: Memory, sizeLimit: 16Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: sglang-api
spec:
  # Workers are ready too, but only the leader serves.
  selector:
    leaderworkerset.sigs.k8s.io/name: sglang
    leaderworkerset.sigs.k8s.io/worker-index: "0"
  ports:
    - {name: api, port: 30000, targetPort: api}
