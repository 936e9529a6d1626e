# Process 1 of the guest. It starts a Kubernetes of one node, with as little idle work as it can.
# $token comes from the kernel's command line.
if [ $$ != 1 ]; then
  echo "This changes the whole system, so it runs only as the guest's first process."
  exit 1
fi
export PATH=/opt/kubernetes:/usr/sbin:/usr/bin HOME=/root
# Collecting garbage and preempting by signal are dear under emulation.
export GOGC=400 GODEBUG=asyncpreemptoff=1
node=10.200.0.1
cd /opt/run

mkdir -p /dev/pts /dev/shm /etc/cni/net.d
mount -t cgroup2 cgroup /sys/fs/cgroup
mount -t devpts pts /dev/pts
mount -t tmpfs shm /dev/shm
mount -t tmpfs run /run
mount --make-rshared /
ln -s /proc/self/fd /dev/fd

hostname guest
printf '127.0.0.1 localhost\n%s guest\n' $node >/etc/hosts
: >/etc/resolv.conf
modprobe -a virtio_net overlay br_netfilter dummy veth nf_conntrack
sysctl -qw net.ipv4.ip_forward=1 net.bridge.bridge-nf-call-iptables=1
# Services need a default route. This one leads to a device that drops everything.
ip -batch - <<END
link set lo up
address add 10.0.2.15/24 dev eth0
link set eth0 up
link add nowhere type dummy
address add $node/24 dev nowhere
link set nowhere up
route add default dev nowhere
END

echo "$token,admin,admin,system:masters" >tokens
cat >kubeconfig <<END
apiVersion: v1
kind: Config
current-context: guest
contexts: [{name: guest, context: {cluster: guest, user: admin}}]
users: [{name: admin, user: {token: "$token"}}]
clusters:
  - name: guest
    cluster: {server: "https://127.0.0.1:6443", certificate-authority: /opt/run/tls.crt}
END
cat >kubelet.yaml <<END
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
cgroupDriver: cgroupfs
clusterDNS: [$node]
clusterDomain: cluster.local
resolvConf: ""
tlsCertFile: /opt/run/tls.crt
tlsPrivateKeyFile: /opt/run/tls.key
authentication: {anonymous: {enabled: true}, webhook: {enabled: false}}
authorization: {mode: AlwaysAllow}
runtimeRequestTimeout: 10m
localStorageCapacityIsolation: false
evictionHard: {memory.available: 50Mi}
END
cat >containerd.toml <<END
version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "localhost/pause:test"
cni.bin_dir = "/usr/lib/cni"
END
cat >/etc/cni/net.d/pods.conflist <<END
{"cniVersion": "1.0.0", "name": "pods", "plugins": [{
  "type": "bridge", "bridge": "cni0", "isGateway": true, "hairpinMode": true,
  "ipam": {"type": "host-local", "subnet": "10.244.0.0/16", "routes": [{"dst": "0.0.0.0/0"}]}
}]}
END
# Names are cached for as long as under kubeadm, so a pod's old address outlives it here too.
cat >Corefile <<END
.:53 {
  bind $node
  kubernetes cluster.local in-addr.arpa ip6.arpa {
    kubeconfig /opt/run/kubeconfig guest
    ttl 30
  }
  cache 30
}
END

keep() {
  while true; do
    "$@" >>"/var/log/$1.log" 2>&1
    echo "$1 ended after $SECONDS s: $(tail -n 1 "/var/log/$1.log")"
    sleep 2
  done &
}

keep python3 shell.py "$token"
keep containerd --config containerd.toml
keep etcd --data-dir=/run/etcd --heartbeat-interval=500 --election-timeout=2500 --log-level=error
until (: </dev/tcp/127.0.0.1/2379) 2>/dev/null; do sleep 1; done
keep kube-apiserver --etcd-servers=http://127.0.0.1:2379 --advertise-address=$node \
  --service-cluster-ip-range=10.96.0.0/24 --kubelet-preferred-address-types=InternalIP \
  --token-auth-file=tokens --authorization-mode=AlwaysAllow \
  --tls-cert-file=tls.crt --tls-private-key-file=tls.key \
  --service-account-key-file=tls.crt --service-account-signing-key-file=tls.key \
  --service-account-issuer=https://kubernetes.default.svc \
  --disable-admission-plugins=TaintNodesByCondition,ServiceAccount,ValidatingAdmissionPolicy,ResourceQuota,LimitRanger \
  --enable-priority-and-fairness=false --watch-cache=false --profiling=false \
  --feature-gates=SizeBasedListCostEstimate=false \
  --runtime-config=autoscaling/v1=false,autoscaling/v2=false,certificates.k8s.io/v1=false \
  --etcd-count-metric-poll-period=0 --etcd-db-metric-poll-interval=0
until curl -sf -m 30 --cacert tls.crt -H "Authorization: Bearer $token" \
  https://127.0.0.1:6443/readyz >/dev/null; do sleep 3; done

for image in *.tar; do
  until ctr --namespace k8s.io images import "$image"; do sleep 2; done
done
keep kubelet --config=kubelet.yaml --kubeconfig=kubeconfig --node-ip=$node \
  --housekeeping-interval=60s
# There is no scheduler. The program places each pod itself, to choose the order of a start.
keep kube-controller-manager --kubeconfig=kubeconfig --leader-elect=false --secure-port=0 \
  --feature-gates=WatchListClient=false \
  --controllers=job,statefulset,deployment,replicaset,endpointslice,garbagecollector,disruption,nodelifecycle,taint-eviction-controller
keep coredns -conf Corefile
keep kube-proxy --kubeconfig=kubeconfig --cluster-cidr=10.244.0.0/16 \
  --iptables-sync-period=10m --conntrack-max-per-core=0
echo "everything was started after $SECONDS s"
while true; do wait; done
