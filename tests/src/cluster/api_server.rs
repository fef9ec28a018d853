//! A real etcd and kube-apiserver.

use std::{
    fs,
    net::SocketAddr,
    ops::Deref,
    path::{Path, PathBuf},
    process::Command,
    sync::Mutex,
    time::Duration,
};

use serde_json::{Value, json};

use crate::{Api, Dual, Family, Host, LAN_CIDR, Process, SERVICE_CIDR, Sandbox, cache_dir, eventually_within, tool};

const PORT: u16 = 6443;
const ADMIN_TOKEN: &str = "lab-admin";
/// Where etcd listens, inside the API server's host.
pub const ETCD_URL: &str = "http://127.0.0.1:2379";

/// A control plane with RBAC and no controllers. It derefs to a client with every right.
pub struct ApiServer {
    admin: Api,
    server: Mutex<Option<Process>>,
    etcd: Process,
    program: PathBuf,
    dir: PathBuf,
    host: Host,
    /// Admission plugins that wait for controllers which do not run here.
    without_plugins: Mutex<&'static str>,
}

impl Deref for ApiServer {
    type Target = Api;

    fn deref(&self) -> &Api {
        &self.admin
    }
}

impl ApiServer {
    /// Starts one with no lab around it. Its clients run in [`ApiServer::host`].
    pub fn standalone() -> Self {
        Self::alone(tool("kube-apiserver"))
    }

    /// As [`Self::standalone`], of the oldest Kubernetes that the chart installs on.
    pub fn oldest() -> Self {
        let program = cache_dir().join("kubernetes-1.30/bin/kube-apiserver");
        assert!(program.is_file(), "{} is missing: run `cargo xtask setup`", program.display());
        let server = Self::alone(program);
        assert_eq!(server.get("/version")["minor"], "30");
        server
    }

    fn alone(program: PathBuf) -> Self {
        let sandbox = Sandbox::new();
        let host = Host::new(&sandbox, sandbox.cgroup().clone(), "control", Dual::nth(LAN_CIDR, 2));
        host.configure("lo", host.addresses(), Dual { v4: 32, v6: 128 }, None);
        let server = Self::launch(host, program);
        server.wait_ready();
        server
    }

    /// Starts one in `host`, without waiting for it.
    pub(crate) fn launch(host: Host, program: PathBuf) -> Self {
        let dir = host.sandbox().unique_path("control");
        fs::create_dir(&dir).expect("create the control plane's folder");
        fs::write(dir.join("tokens"), format!("{ADMIN_TOKEN},admin,admin,system:masters\n")).expect("write the tokens");
        make_certificate(&dir, &host);

        let mut etcd = host.command(tool("etcd"));
        etcd.arg("--data-dir").arg(dir.join("etcd")).arg("--unsafe-no-fsync");
        etcd.args(["--listen-client-urls", ETCD_URL, "--advertise-client-urls", ETCD_URL]);
        etcd.args(["--listen-peer-urls=http://127.0.0.1:2380", "--heartbeat-interval=20", "--election-timeout=100"]);
        let etcd = host.spawn("etcd", etcd);

        let admin = Api::new(&host, &kubeconfig(&dir, (host.ip(Family::V4), PORT).into(), ADMIN_TOKEN));
        let without_plugins = Mutex::new("ServiceAccount,TaintNodesByCondition");
        let server = Self { admin, server: Mutex::default(), etcd, program, dir, host, without_plugins };
        server.spawn();
        server
    }

    fn spawn(&self) {
        // A first attempt that finds no etcd is repeated only after a second.
        crate::wait_until("etcd to listen", || {
            self.etcd.assert_running();
            self.host.dial(([127, 0, 0, 1], 2379).into()).try_tcp().is_ok()
        });
        let mut command = self.host.command(&self.program);
        command.current_dir(&self.dir).env("GOGC", "400").args([
            &format!("--etcd-servers={ETCD_URL}"),
            &format!("--advertise-address={}", self.host.ip(Family::V4)),
            &format!("--secure-port={PORT}"),
            &format!("--service-cluster-ip-range={SERVICE_CIDR}"),
            "--tls-cert-file=cert.pem",
            "--tls-private-key-file=key.pem",
            "--token-auth-file=tokens",
            "--authorization-mode=Node,RBAC",
            "--service-account-issuer=https://kubernetes.default.svc",
            "--service-account-key-file=cert.pem",
            "--service-account-signing-key-file=key.pem",
            "--allow-privileged",
            &format!("--disable-admission-plugins={}", self.without_plugins.lock().unwrap()),
            "--kubelet-preferred-address-types=InternalIP",
            "--enable-priority-and-fairness=false",
        ]);
        *self.server.lock().unwrap() = Some(self.host.spawn("kube-apiserver", command));
    }

    pub(crate) fn wait_ready(&self) {
        eventually_within(Duration::from_secs(240), "the API server", || {
            self.server.lock().unwrap().as_ref().expect("a started API server").assert_running();
            self.try_get("/readyz")?;
            self.try_get("/api/v1/namespaces/default/services/kubernetes")
        });
    }

    /// Kills the API server. etcd and its data stay.
    pub fn stop(&self) {
        self.server.lock().unwrap().take();
    }

    /// Starts it again after [`ApiServer::stop`], and waits until it is ready.
    pub fn start(&self) {
        self.spawn();
        self.wait_ready();
    }

    pub fn restart(&self) {
        self.stop();
        self.start();
    }

    /// Restarts it so that pods are given their ServiceAccount's token, as those that a kubelet runs must be.
    pub fn admit_real_pods(&self) {
        *self.without_plugins.lock().unwrap() = "TaintNodesByCondition";
        self.restart();
    }

    /// Compacts etcd and restarts the server, which empties its watch cache. No earlier watch can resume after this.
    pub fn forget_history(&self) {
        let marker = json!({"metadata": {"generateName": "compaction-"}});
        let written = self.post("/api/v1/namespaces/default/configmaps", &marker);
        let revision = written["metadata"]["resourceVersion"].as_str().expect("a revision");
        self.host.exec(&format!("{} --endpoints {ETCD_URL} compact {revision}", tool("etcdctl").display()));
        self.restart();
    }

    /// The host that it runs in, `control`.
    pub fn host(&self) -> &Host {
        &self.host
    }

    pub fn address(&self) -> SocketAddr {
        (self.host.ip(Family::V4), PORT).into()
    }

    /// Its self-signed certificate, which also names 127.0.0.1 and the `kubernetes` Service.
    pub fn certificate(&self) -> PathBuf {
        self.dir.join("cert.pem")
    }

    pub fn admin_token(&self) -> &'static str {
        ADMIN_TOKEN
    }

    /// A token of a ServiceAccount that exists.
    pub fn token(&self, namespace: &str, account: &str) -> String {
        let path = format!("/api/v1/namespaces/{namespace}/serviceaccounts/{account}/token");
        let request = json!({"apiVersion": "authentication.k8s.io/v1", "kind": "TokenRequest", "spec": {}});
        self.post(&path, &request)["status"]["token"].as_str().expect("a token").into()
    }

    /// A kubeconfig file with every right.
    pub fn kubeconfig(&self) -> PathBuf {
        self.kubeconfig_for(self.address(), ADMIN_TOKEN)
    }

    /// A kubeconfig file for another user, or for a proxy's address.
    pub fn kubeconfig_for(&self, server: SocketAddr, token: &str) -> PathBuf {
        let path = self.host.sandbox().unique_path("kubeconfig");
        fs::write(&path, kubeconfig(&self.dir, server, token).to_string()).expect("write the kubeconfig");
        path
    }

    /// Starts the real kube-controller-manager with only the named controllers, such as `endpointslice-controller`.
    pub fn controller_manager(&self, controllers: &str) -> Process {
        let mut command = self.host.command(tool("kube-controller-manager"));
        command.arg("--kubeconfig").arg(self.kubeconfig());
        command.args(["--controllers", controllers, "--leader-elect=false", "--secure-port=0"]);
        self.host.spawn("kube-controller-manager", command)
    }
}

fn kubeconfig(dir: &Path, server: SocketAddr, token: &str) -> Value {
    let cluster = json!({"server": format!("https://{server}"), "certificate-authority": dir.join("cert.pem")});
    json!({
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "lab", "cluster": cluster}],
        "users": [{"name": "lab", "user": {"token": token}}],
        "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": "lab"}}],
        "current-context": "lab",
    })
}

/// One key serves TLS and signs ServiceAccount tokens.
fn make_certificate(dir: &Path, host: &Host) {
    let (own, service) = (host.ip(Family::V4), Dual::nth(SERVICE_CIDR, 1).v4);
    let mut command = Command::new(tool("openssl"));
    command.current_dir(dir).args(["req", "-x509", "-nodes", "-subj", "/CN=lab", "-days", "2"]);
    command.args(["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-keyout", "key.pem", "-out", "cert.pem"]);
    command.args(["-addext", "basicConstraints=critical,CA:FALSE", "-addext"]);
    command.arg(format!("subjectAltName=IP:{own},IP:{service},IP:127.0.0.1,DNS:kubernetes.default.svc"));
    let output = command.output().expect("run openssl");
    assert!(output.status.success(), "openssl failed: {}", String::from_utf8_lossy(&output.stderr));
}
