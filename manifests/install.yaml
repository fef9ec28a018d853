# Rendered from the chart. Replace the placeholder for the API server's URL: see docs/install.md.
---
# Source: fairlead/crds/addresspools.yaml
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: addresspools.fairlead.dev
spec:
  group: fairlead.dev
  scope: Cluster
  names:
    kind: AddressPool
    listKind: AddressPoolList
    plural: addresspools
    singular: addresspool
    categories: [fairlead]
  versions:
    - name: v1alpha1
      served: true
      storage: true
      subresources:
        status: {}
      additionalPrinterColumns:
        - {name: Addresses, type: string, jsonPath: .spec.addresses}
        - {name: Announce, type: string, jsonPath: .spec.announce}
        - {name: Used, type: integer, jsonPath: .status.used}
        - {name: Free, type: integer, jsonPath: .status.free}
        - {name: Ready, type: string, jsonPath: '.status.conditions[?(@.type=="Ready")].status'}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
      schema:
        openAPIV3Schema:
          description: Addresses that Fairlead hands to LoadBalancer Services and Gateways, and how it announces them.
          type: object
          required: [spec]
          properties:
            apiVersion: {type: string}
            kind: {type: string}
            metadata: {type: object}
            spec:
              type: object
              required: [addresses]
              properties:
                addresses:
                  description: >-
                    CIDRs, first-last ranges or single addresses, of either family. An IPv4 CIDR of /24 or wider
                    leaves out its first and last address, and an IPv6 CIDR of /64 or wider its first.
                  type: array
                  minItems: 1
                  maxItems: 256
                  items:
                    type: string
                    maxLength: 96
                    x-kubernetes-validations:
                      - rule: >-
                          self.matches('^([0-9]{1,3}([.][0-9]{1,3}){3}(/([12]?[0-9]|3[0-2])| *- *[0-9]{1,3}([.][0-9]{1,3}){3})?|[0-9a-fA-F]*:[0-9a-fA-F:.]+(/([1-9]?[0-9]|1[01][0-9]|12[0-8])| *- *[0-9a-fA-F]*:[0-9a-fA-F:.]+)?)$')
                        message: must be a CIDR (192.0.2.0/28), a range (192.0.2.10-192.0.2.20) or one address
                announce:
                  description: >-
                    L2 has one node answer ARP and NDP for each address. BGP has every node that can serve it offer a
                    route to its BGP daemon. None leaves routing to you.
                  type: string
                  enum: [L2, BGP, None]
                  default: L2
                autoAssign:
                  description: When false, only objects that ask for this pool or one of its addresses draw on it.
                  type: boolean
                  default: true
                namespaceSelector:
                  description: The namespaces whose objects may take an address. All, when absent.
                  type: object
                  x-kubernetes-map-type: atomic
                  properties:
                    matchLabels:
                      type: object
                      additionalProperties: {type: string}
                    matchExpressions:
                      type: array
                      maxItems: 64
                      items:
                        type: object
                        required: [key, operator]
                        properties:
                          key: {type: string, minLength: 1}
                          operator: {type: string, enum: [In, NotIn, Exists, DoesNotExist]}
                          values:
                            type: array
                            items: {type: string}
                        x-kubernetes-validations:
                          - rule: "(self.operator in ['In', 'NotIn']) == (has(self.values) && size(self.values) > 0)"
                            message: In and NotIn need values; Exists and DoesNotExist take none
                serviceSelector:
                  description: The Services and Gateways that may take an address. All, when absent.
                  type: object
                  x-kubernetes-map-type: atomic
                  properties:
                    matchLabels:
                      type: object
                      additionalProperties: {type: string}
                    matchExpressions:
                      type: array
                      maxItems: 64
                      items:
                        type: object
                        required: [key, operator]
                        properties:
                          key: {type: string, minLength: 1}
                          operator: {type: string, enum: [In, NotIn, Exists, DoesNotExist]}
                          values:
                            type: array
                            items: {type: string}
                        x-kubernetes-validations:
                          - rule: "(self.operator in ['In', 'NotIn']) == (has(self.values) && size(self.values) > 0)"
                            message: In and NotIn need values; Exists and DoesNotExist take none
                nodeSelector:
                  description: The nodes that may announce these addresses. All, when absent.
                  type: object
                  x-kubernetes-map-type: atomic
                  properties:
                    matchLabels:
                      type: object
                      additionalProperties: {type: string}
                    matchExpressions:
                      type: array
                      maxItems: 64
                      items:
                        type: object
                        required: [key, operator]
                        properties:
                          key: {type: string, minLength: 1}
                          operator: {type: string, enum: [In, NotIn, Exists, DoesNotExist]}
                          values:
                            type: array
                            items: {type: string}
                        x-kubernetes-validations:
                          - rule: "(self.operator in ['In', 'NotIn']) == (has(self.values) && size(self.values) > 0)"
                            message: In and NotIn need values; Exists and DoesNotExist take none
            status:
              type: object
              properties:
                used:
                  description: Addresses that have a holder.
                  type: integer
                  format: int64
                free:
                  description: Addresses that have none, counted up to 2^53 - 1.
                  type: integer
                  format: int64
                ipv4:
                  type: object
                  properties:
                    used: {type: integer, format: int64}
                    free: {type: integer, format: int64}
                ipv6:
                  type: object
                  properties:
                    used: {type: integer, format: int64}
                    free: {type: integer, format: int64}
                conditions:
                  description: Ready is false for a bad entry or an overlap. Exhausted is true when a family has run out.
                  type: array
                  x-kubernetes-list-type: map
                  x-kubernetes-list-map-keys: [type]
                  items:
                    type: object
                    required: [type, status, reason, message, lastTransitionTime]
                    properties:
                      type: {type: string}
                      status: {type: string, enum: ["True", "False", Unknown]}
                      reason: {type: string}
                      message: {type: string}
                      lastTransitionTime: {type: string, format: date-time}
                      observedGeneration: {type: integer, format: int64}

---
# Source: fairlead/templates/namespace.yaml
apiVersion: v1
kind: Namespace
metadata:
  name: fairlead-system
  labels:
    app.kubernetes.io/name: fairlead
    pod-security.kubernetes.io/enforce: privileged

---
# Source: fairlead/templates/agent-rbac.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: fairlead
  namespace: fairlead-system
  labels:
    app.kubernetes.io/name: fairlead
    app.kubernetes.io/component: agent
---
# Source: fairlead/templates/controller-rbac.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: fairlead-controller
  namespace: fairlead-system
  labels:
    app.kubernetes.io/name: fairlead
    app.kubernetes.io/component: controller
---
# Source: fairlead/templates/agent.yaml
apiVersion: v1
kind: ConfigMap
metadata:
  name: fairlead
  namespace: fairlead-system
  labels:
    app.kubernetes.io/name: fairlead
    app.kubernetes.io/component: agent
data:
  config.yaml: |
    apiVersion: config.fairlead.dev/v1alpha1
    kind: SharedConfiguration
---
# Source: fairlead/templates/agent-rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: fairlead
  labels:
    app.kubernetes.io/name: fairlead
    app.kubernetes.io/component: agent
rules:
  - apiGroups: [""]
    resources: [namespaces, nodes, services]
    verbs: [list, watch]
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [list, watch]
  - apiGroups: [fairlead.dev]
    resources: [addresspools]
    verbs: [list, watch]
  - apiGroups: [gateway.networking.k8s.io]
    resources: [gatewayclasses, gateways, referencegrants, tcproutes, udproutes]
    verbs: [list, watch]
  # To learn when a custom resource is installed, without asking for it again and again.
  - apiGroups: [apiextensions.k8s.io]
    resources: [customresourcedefinitions]
    resourceNames:
      - gatewayclasses.gateway.networking.k8s.io
      - gateways.gateway.networking.k8s.io
      - referencegrants.gateway.networking.k8s.io
      - tcproutes.gateway.networking.k8s.io
      - udproutes.gateway.networking.k8s.io
    verbs: [list, watch]
  - apiGroups: ["", events.k8s.io]
    resources: [events]
    verbs: [create, patch]
---
# Source: fairlead/templates/controller-rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: fairlead-controller
  labels:
    app.kubernetes.io/name: fairlead
    app.kubernetes.io/component: controller
rules:
  - apiGroups: [""]
    resources: [namespaces, nodes, services]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [services, services/status]
    verbs: [patch]
  - apiGroups: [fairlead.dev]
    resources: [addresspools]
    verbs: [list, watch]
  - apiGroups: [fairlead.dev]
    resources: [addresspools/status]
    verbs: [patch]
  - apiGroups: [gateway.networking.k8s.io]
    resources: [gatewayclasses, gateways, referencegrants, tcproutes, udproutes]
    verbs: [list, watch]
  - apiGroups: [gateway.networking.k8s.io]
    resources: [gatewayclasses, gatewayclasses/status, gateways/status, tcproutes/status, udproutes/status]
    verbs: [patch]
  - apiGroups: ["", events.k8s.io]
    resources: [events]
    verbs: [create, patch]
---
# Source: fairlead/templates/agent-rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: fairlead
  labels:
    app.kubernetes.io/name: fairlead
    app.kubernetes.io/component: agent
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: fairlead}
subjects:
  - {kind: ServiceAccount, name: fairlead, namespace: fairlead-system}
---
# Source: fairlead/templates/controller-rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: fairlead-controller
  labels:
    app.kubernetes.io/name: fairlead
    app.kubernetes.io/component: controller
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: fairlead-controller}
subjects:
  - {kind: ServiceAccount, name: fairlead-controller, namespace: fairlead-system}
---
# Source: fairlead/templates/agent-rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: fairlead
  namespace: fairlead-system
  labels:
    app.kubernetes.io/name: fairlead
    app.kubernetes.io/component: agent
rules:
  # The key that authenticates the messages between the nodes of L2 pools.
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [fairlead-membership]
    verbs: [list, watch]

---
# Source: fairlead/templates/controller-rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: fairlead-controller
  namespace: fairlead-system
  labels:
    app.kubernetes.io/name: fairlead
    app.kubernetes.io/component: controller
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [fairlead-controller]
    verbs: [get, update]
  # RBAC cannot narrow `create` to one name.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [fairlead-membership]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [secrets]
    verbs: [create]

---
# Source: fairlead/templates/agent-rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: fairlead
  namespace: fairlead-system
  labels:
    app.kubernetes.io/name: fairlead
    app.kubernetes.io/component: agent
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: fairlead}
subjects:
  - {kind: ServiceAccount, name: fairlead, namespace: fairlead-system}
---
# Source: fairlead/templates/controller-rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: fairlead-controller
  namespace: fairlead-system
  labels:
    app.kubernetes.io/name: fairlead
    app.kubernetes.io/component: controller
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: fairlead-controller}
subjects:
  - {kind: ServiceAccount, name: fairlead-controller, namespace: fairlead-system}
---
# Source: fairlead/templates/agent.yaml
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: fairlead
  namespace: fairlead-system
  labels:
    app.kubernetes.io/name: fairlead
    app.kubernetes.io/component: agent
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: fairlead
      app.kubernetes.io/component: agent
  # The new agent takes over before the old one stops. So the pod declares no ports: two could not share a node.
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      maxSurge: 10%
      maxUnavailable: 0
  template:
    metadata:
      labels:
        app.kubernetes.io/name: fairlead
        app.kubernetes.io/component: agent
      annotations:
        kubectl.kubernetes.io/default-container: agent
    spec:
      serviceAccountName: fairlead
      hostNetwork: true
      # The node's resolver, since cluster DNS is itself a Service.
      dnsPolicy: Default
      enableServiceLinks: false
      priorityClassName: system-node-critical
      nodeSelector:
        kubernetes.io/os: "linux"
      tolerations:
        - operator: Exists
      containers:
        - name: agent
          image: "localhost/fairlead:0.1.0"
          imagePullPolicy: IfNotPresent
          args: ["run","--linger"]
          # As variables, these also reach the commands that `kubectl exec` runs.
          env:
            - name: FAIRLEAD_API_SERVER
              value: "API_SERVER_URL"
            - name: FAIRLEAD_NODE_NAME
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
            - name: FAIRLEAD_CONFIG
              value: /etc/fairlead/config.yaml
            - name: FAIRLEAD_PROBE_SOCKET
              value: /run/fairlead/probe.sock
          # Not by HTTP: during an upgrade, the old agent would answer for the new one.
          readinessProbe:
            exec:
              command: [fairlead, probe, ready]
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            exec:
              command: [fairlead, probe, live]
            initialDelaySeconds: 30
            periodSeconds: 20
            timeoutSeconds: 10
          resources:
            requests:
              cpu: 50m
              memory: 256Mi
          securityContext:
            privileged: true
            readOnlyRootFilesystem: true
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: config, mountPath: /etc/fairlead, readOnly: true}
            - {name: run, mountPath: /run/fairlead}
            # Where the node has no BPF file system, the agent mounts one that outlives the pod.
            - {name: bpf, mountPath: /sys/fs/bpf, mountPropagation: Bidirectional}
            - {name: cgroup, mountPath: /sys/fs/cgroup}
      volumes:
        - name: config
          configMap: {name: fairlead}
        - name: run
          emptyDir: {}
        - name: bpf
          hostPath: {path: /sys/fs/bpf, type: Directory}
        - name: cgroup
          hostPath: {path: /sys/fs/cgroup, type: Directory}

---
# Source: fairlead/templates/controller.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: fairlead-controller
  namespace: fairlead-system
  labels:
    app.kubernetes.io/name: fairlead
    app.kubernetes.io/component: controller
spec:
  replicas: 2
  selector:
    matchLabels:
      app.kubernetes.io/name: fairlead
      app.kubernetes.io/component: controller
  template:
    metadata:
      labels:
        app.kubernetes.io/name: fairlead
        app.kubernetes.io/component: controller
    spec:
      serviceAccountName: fairlead-controller
      dnsPolicy: Default
      enableServiceLinks: false
      priorityClassName: system-cluster-critical
      nodeSelector:
        kubernetes.io/os: linux
      tolerations:
        - key: node-role.kubernetes.io/control-plane
          operator: Exists
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: fairlead
              app.kubernetes.io/component: controller
      containers:
        - name: controller
          image: "localhost/fairlead:0.1.0"
          imagePullPolicy: IfNotPresent
          args:
            - controller
            - "--api-server=API_SERVER_URL"
            - "--healthz-bind-address=[::]:10257"
            - "--load-balancer-class=fairlead.dev/lb"
          livenessProbe:
            httpGet: {path: /livez, port: 10257}
            periodSeconds: 20
            timeoutSeconds: 10
          resources:
            requests:
              cpu: 10m
              memory: 64Mi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            runAsNonRoot: true
            runAsUser: 65532
            runAsGroup: 65532
            capabilities:
              drop: [ALL]
            seccompProfile: {type: RuntimeDefault}
          terminationMessagePolicy: FallbackToLogsOnError
