// V8 walks its own stacks to collect garbage, to throw and to deoptimise, and looks up each return address.
// build: printf '#!/bin/sh\nexec node --expose-gc "%s"\n' "$SRC" > $OUT && chmod +x $OUT
'use strict';

function check(ok, reason) {
  if (!ok) {
    console.log(`FAIL ${reason}`);
    process.exit(1);
  }
}

function descend(depth, list) {
  if (depth === 0) throw Object.assign(new Error('bottom'), { list });
  // The callback puts native frames between the JavaScript ones.
  return JSON.parse('[1]', () => descend(depth - 1, { depth, next: list }));
}

function work() {
  for (let i = 0; i < 20; i++) {
    try {
      descend(20, null);
    } catch (error) {
      let sum = 0;
      for (let node = error.list; node; node = node.next) sum += node.depth;
      check(sum === 210 && error.stack.includes('descend'), 'wrong exception');
    }
    const words = Array.from({ length: 500 }, (_, n) => `w${n}`).sort((a, b) => a.slice(1) - b.slice(1));
    check(words.join(' ').replace(/w(\d+)/g, (_, n) => n % 2).length === 999, 'wrong text');
  }
}

const background = setInterval(work, 20);
require('readline')
  .createInterface({ input: process.stdin })
  .on('line', () => {
    const start = process.hrtime.bigint();
    for (let i = 0; i < 3; i++) work(), global.gc();
    console.log(`done ${process.hrtime.bigint() - start}`);
  })
  .on('close', () => clearInterval(background));
console.log('ready');
