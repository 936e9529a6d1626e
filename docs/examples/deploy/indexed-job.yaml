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
  # A pod on an unreachable node never finishes terminating, so do not wait for that.
  # Kubernetes allows no podFailurePolicy with this, so a script that always crashes gets seven sets
  # of pods, with ten minutes of back-off. And a finished Job is not Complete while a pod on a lost
  # node remains: delete that Node, or the pod with --force.
  podReplacementPolicy: TerminatingOrFailed
  # Each index may lose six pods, and has a back-off of its own. A seventh fails the Job.
  # The back-off is 10 s, and doubles each time. Raise the limit if nodes are often preempted.
  backoffLimitPerIndex: 6
  maxFailedIndexes: 0
  template:
    spec:
      subdomain: train
      restartPolicy: Never
      # More than --grace.
      terminationGracePeriodSeconds: 150
      # By default a pod stays on a lost node for 300 s, while all the others wait.
      tolerations:
        - {key: node.kubernetes.io/unreachable, effect: NoExecute, operator: Exists, tolerationSeconds: 30}
        - {key: node.kubernetes.io/not-ready, effect: NoExecute, operator: Exists, tolerationSeconds: 30}
      containers:
        - name: train
          image: registry.example.com/train
          command:
            # Pod 0 leads. The others take any rank, so that a replacement can wait as a spare
            # while the pod that it replaces is still saving. A fixed rank would be refused.
            - sh
            - -c
            - test "$JOB_COMPLETION_INDEX" = 0 || export TRIO_REPLICA_RANK=auto; exec "$@"
            - sh
            - trio-replica
            - run
            - --addr=train-0.train
            - --nnodes=3
            - --name=$(JOB_UID)
            - --nproc-per-node=8
            # Enough for the Job's back-off, a new node and its image.
            - --timeout=1800
            # A crashed child restarts in the same pods.
            - --max-restarts=3
            # A deleted or evicted pod leaves alone, and the others wait for its replacement.
            # Otherwise every pod would end, and each would count as a failure.
            - --replace-preempted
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
              # Fit this to your nodes. A child that exceeds it gets its whole container killed.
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
  name: train
spec:
  # PyTorch's ports have no password, so only the Job's own pods may connect.
  podSelector:
    matchLabels: {batch.kubernetes.io/job-name: train}
  ingress:
    - from:
        - podSelector:
            matchLabels: {batch.kubernetes.io/job-name: train}
