// wgctrl-probe lets the tests reach a device through Go's wgctrl, as exporters and
// orchestrators do.
package main

import (
	"encoding/json"
	"fmt"
	"net"
	"os"
	"strconv"
	"time"

	"golang.zx2c4.com/wireguard/wgctrl"
	"golang.zx2c4.com/wireguard/wgctrl/wgtypes"
)

const usage = "usage: wgctrl-probe get NAME | add NAME PUBKEY PREFIX | remove NAME PUBKEY" +
	" | replace NAME KEY PORT PUBKEY ENDPOINT PREFIX..."

// The fields are named as in `tightwire show --json`.
type device struct {
	Name       string `json:"name"`
	Type       string `json:"type"`
	PublicKey  string `json:"public_key"`
	ListenPort int    `json:"listen_port"`
	Peers      []peer `json:"peers"`
}

type peer struct {
	PublicKey  string   `json:"public_key"`
	Endpoint   *string  `json:"endpoint"`
	AllowedIPs []string `json:"allowed_ips"`
	// Seconds, or 0 for none.
	Keepalive int `json:"persistent_keepalive"`
	// Unix time, or 0 for never.
	LatestHandshake int64 `json:"latest_handshake"`
	RxBytes         int64 `json:"rx_bytes"`
	TxBytes         int64 `json:"tx_bytes"`
}

func main() {
	client, err := wgctrl.New()
	check(err)
	switch words := os.Args[1:]; {
	case len(words) == 2 && words[0] == "get":
		found, err := client.Device(words[1])
		check(err)
		check(json.NewEncoder(os.Stdout).Encode(describe(found)))
	case len(words) == 4 && words[0] == "add":
		_, prefix, err := net.ParseCIDR(words[3])
		check(err)
		configure(client, words[1], words[2], wgtypes.PeerConfig{AllowedIPs: []net.IPNet{*prefix}})
	case len(words) == 3 && words[0] == "remove":
		configure(client, words[1], words[2], wgtypes.PeerConfig{Remove: true})
	case len(words) >= 7 && words[0] == "replace":
		check(client.ConfigureDevice(words[1], replacement(words[2:])))
	default:
		fmt.Fprintln(os.Stderr, usage)
		os.Exit(2)
	}
}

func configure(client *wgctrl.Client, name, publicKey string, change wgtypes.PeerConfig) {
	key, err := wgtypes.ParseKey(publicKey)
	check(err)
	change.PublicKey = key
	check(client.ConfigureDevice(name, wgtypes.Config{Peers: []wgtypes.PeerConfig{change}}))
}

// A request that replaces all of a device's settings, as controllers send it.
func replacement(words []string) wgtypes.Config {
	privateKey, err := wgtypes.ParseKey(words[0])
	check(err)
	port, err := strconv.Atoi(words[1])
	check(err)
	only := wgtypes.PeerConfig{ReplaceAllowedIPs: true, PersistentKeepaliveInterval: new(time.Duration)}
	only.PublicKey, err = wgtypes.ParseKey(words[2])
	check(err)
	only.Endpoint, err = net.ResolveUDPAddr("udp", words[3])
	check(err)
	for _, word := range words[4:] {
		_, prefix, err := net.ParseCIDR(word)
		check(err)
		only.AllowedIPs = append(only.AllowedIPs, *prefix)
	}
	peers := []wgtypes.PeerConfig{only}
	return wgtypes.Config{PrivateKey: &privateKey, ListenPort: &port, ReplacePeers: true, Peers: peers}
}

func describe(found *wgtypes.Device) device {
	peers := []peer{}
	for _, each := range found.Peers {
		peers = append(peers, describePeer(each))
	}
	return device{found.Name, found.Type.String(), found.PublicKey.String(), found.ListenPort, peers}
}

func describePeer(found wgtypes.Peer) peer {
	described := peer{
		PublicKey:  found.PublicKey.String(),
		AllowedIPs: []string{},
		Keepalive:  int(found.PersistentKeepaliveInterval.Seconds()),
		RxBytes:    found.ReceiveBytes,
		TxBytes:    found.TransmitBytes,
	}
	if found.Endpoint != nil {
		endpoint := found.Endpoint.String()
		described.Endpoint = &endpoint
	}
	for _, prefix := range found.AllowedIPs {
		described.AllowedIPs = append(described.AllowedIPs, prefix.String())
	}
	if !found.LastHandshakeTime.IsZero() {
		described.LatestHandshake = found.LastHandshakeTime.Unix()
	}
	return described
}

func check(err error) {
	if err != nil {
		fmt.Fprintln(os.Stderr, "error:", err)
		os.Exit(1)
	}
}
