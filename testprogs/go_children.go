// Go starts processes without the C library. This starts three copies of itself and then becomes a fourth. Only the
// copies call t_work.
// build: go build -o $OUT $SRC
// build: go build -buildmode=pie -ldflags=-s -o $OUT $SRC
package main

import (
	"os"
	"os/exec"
	"syscall"
)

//go:noinline
func t_work(x int) int { return x + len(os.Getenv("HOME")) }

func main() {
	if len(os.Args) > 1 {
		for x := 0; x < 20; x++ {
			t_work(x)
		}
		return
	}
	if exec.Command("/nonexistent").Run() == nil {
		panic("a missing program has run")
	}
	results := make(chan error)
	for index := 0; index < 3; index++ {
		go func() { results <- exec.Command(os.Args[0], "work").Run() }()
	}
	for index := 0; index < 3; index++ {
		if err := <-results; err != nil {
			panic(err)
		}
	}
	panic(syscall.Exec(os.Args[0], []string{os.Args[0], "work"}, os.Environ()))
}
