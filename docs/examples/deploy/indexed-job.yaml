# A training job on three nodes. The image holds train.py, PyTorch and trio-replica.
# First: kubectl create secret generic trio-replica --from-literal=secret="$(openssl rand -hex 32)"
apiVersion: v1
kind: Service
metadata:
  name: train
spec:
  # Gives pod 0 the name train-0.train, before it is ready.
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    batch.kubernetes.io/job-name: train
---
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  completionMode: Indexed
  completions: 3
  parallelism: 3
  # An eviction ends the other two pods as well, and those two count. This allows three evictions.
  backoffLimit: 6
  podFailurePolicy:
    rules:
      - action: Ignore
        onPodConditions:
          - {type: DisruptionTarget, status: "True"}
      # The launcher restarts failed children itself, so its failure is final, unless a signal
      # ended it: 137 is SIGKILL, and 143 is SIGTERM on this pod or another.
      - action: FailJob
        onExitCodes: {containerName: train, operator: NotIn, values: [137, 143]}
  template:
    spec:
      subdomain: train
      restartPolicy: Never
      # More than --grace.
      terminationGracePeriodSeconds: 150
      containers:
        - name: train
          image: registry.example.com/train
          command:
            - trio-replica
            - run
            # The rank is JOB_COMPLETION_INDEX.
            - --addr=train-0.train
            - --nnodes=3
            - --name=$(JOB_UID)
            - --nproc-per-node=8
            - --timeout=1800
            - --max-restarts=3
            # Time to save a checkpoint after SIGTERM.
            - --grace=120
            - --
          args: [train.py]
          env:
            - name: JOB_UID
              valueFrom:
                fieldRef:
                  fieldPath: metadata.labels['batch.kubernetes.io/controller-uid']
            - name: TRIO_REPLICA_SECRET
              valueFrom:
                secretKeyRef: {name: trio-replica, key: secret}
          resources:
            limits:
              nvidia.com/gpu: "8"
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: 16Gi}
