// Each isolate runs V8's builtins from a mapping of its own, often where that of an earlier one was.
// build: printf '#!/bin/sh\nexec node --no-opt "%s"\n' "$SRC" > $OUT && chmod +x $OUT
'use strict';
const { Worker } = require('worker_threads');

const WORK = 'for (let i = 0; i < 100; i++) Math.acosh(i)';

require('readline')
  .createInterface({ input: process.stdin })
  .on('line', async () => {
    for (let i = 0; i < 4; i++) await new Promise((ended) => new Worker(WORK, { eval: true }).on('exit', ended));
    console.log('done 0');
  });
console.log('ready');
